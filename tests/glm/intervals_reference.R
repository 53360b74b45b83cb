# Writes intervals_reference.json: coxph and glmnet on (start, stop] times, with the data they used.
# Usage, from this folder: Rscript intervals_reference.R
suppressMessages({library(glmnet); library(survival); library(jsonlite)})
set.seed(2)
patient <- rep(1:40, sample(1:4, 40, TRUE))
n <- length(patient)
X <- round(matrix(rnorm(n * 4), n) + rnorm(40)[patient], 3)
span <- ceiling(6 * rexp(n, exp(drop(X %*% c(0.6, -0.4, 0, 0.1)))))
stop <- sample(0:8, 40, TRUE)[patient] + ave(span, patient, FUN = cumsum)
start <- stop - span
event <- 1 * (runif(n) < 0.7)
weights <- sample(1:3, n, TRUE)
offset <- round(0.3 * rnorm(n), 3)
strata <- patient %% 3
frame <- data.frame(X, start, stop, event, stratum = strata, shift = offset, patient)
control <- coxph.control(eps = 1e-12, toler.chol = 1e-13)

cox <- function(ties) {
  model <- Surv(start, stop, event) ~ X1 + X2 + X3 + X4 + strata(stratum) + offset(shift)
  fit <- coxph(model, frame, weights = weights, ties = ties, control = control, model = TRUE)
  grouped <- function(model) {
    unname(vcov(coxph(model, frame, weights = weights, cluster = patient, ties = ties, control = control)))
  }
  curves <- survfit(fit, frame[c(1, 20, 50), c(1:4, 8, 9)])
  list(
    slopes = unname(coef(fit)), covariance = unname(vcov(fit)), aic = AIC(fit),
    survival = t(sapply(1:3, function(i) summary(curves[i], times = c(3, 9, 20), extend = TRUE)$surv)),
    grouped = grouped(model),
    grouped_from_zero = grouped(Surv(stop, event) ~ X1 + X2 + X3 + X4 + strata(stratum) + offset(shift))
  )
}
path <- function(ties, response, ...) {
  exact <- list(thresh = 1e-22, maxit = 1e7, fdev = 0, devmax = 1)
  fit <- glmnet(X, response, "cox", nlambda = 6, cox.ties = ties, control = exact, ...)
  list(penalties = fit$lambda, slopes = unname(t(as.matrix(fit$beta))))
}
rules <- c(breslow = "breslow", efron = "efron")
response <- Surv(start, stop, event)

write_json(list(
  versions = sapply(c("glmnet", "survival"), function(x) as.character(packageVersion(x)), simplify = FALSE),
  X = X, start = start, stop = stop, event = event, patient = patient, weights = weights,
  offset = offset, strata = strata,
  cox = lapply(rules, cox),
  lasso = lapply(rules, path, response),
  net = lapply(rules, path, stratifySurv(response, strata), alpha = 0.5, weights = weights)
), "intervals_reference.json", digits = 11, auto_unbox = TRUE)

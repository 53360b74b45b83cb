# Writes reference.json: glmnet's paths, and R's ordinal and Cox fits, with the data that they used.
# Usage, from this folder: Rscript reference.R
suppressMessages({library(glmnet); library(survival); library(MASS); library(jsonlite)})
set.seed(1)
n <- 60
X <- round(sweep(matrix(rnorm(n * 5), n) + 0.5 * rnorm(n) + 1, 2, c(1, 10, 0.2, 1, 3), "*"), 3)
X[runif(n) < 0.7, 4] <- 0
wide <- round(matrix(rnorm(n * 70), n), 1)
f <- drop(scale(X) %*% c(0.8, -0.5, 0.4, 0, 0))
y <- list(
  gaussian = round(3 * (f + rnorm(n)), 3),
  binomial = 1 * (f > rlogis(n)),
  poisson = rpois(n, exp(1 + f)),
  multinomial = findInterval(f + rlogis(n), c(-0.7, 0.7)),
  cox = cbind(time = ceiling(8 * rexp(n, exp(f))), status = 1 * (runif(n) < 0.8))
)
weights <- sample(1:3, n, TRUE)
offset <- round(0.3 * rnorm(n), 3)
strata <- rep(1:3, length.out = n)
folds <- sample(rep(1:4, length.out = n))
noise <- rlogis(n)
factors <- c(1, 0, 2, 0.5, 4)
control <- list(thresh = 1e-22, maxit = 1e7, fdev = 0, devmax = 1)

path <- function(family, x = X, response = y[[family]], ...) {
  fit <- glmnet(x, response, family, nlambda = 6, control = control, ...)
  rows <- function(beta) unname(t(as.matrix(beta)))
  list(
    penalties = fit$lambda,
    intercepts = if (family != "cox") unname(fit$a0),
    slopes = if (family == "multinomial") unname(lapply(fit$beta, rows)) else rows(fit$beta)
  )
}
ties <- function(family) if (family == "cox") list(cox.ties = "breslow")
families <- setNames(nm = names(y))
each <- function(...) lapply(families, function(family) do.call(path, c(family, list(...), ties(family))))
folded <- function(family) {
  response <- if (family == "cox") cbind(time = y$cox[, 1] + (1:n) / 100, status = y$cox[, 2]) else y[[family]]
  given <- list(X, response, family = family, foldid = folds, lambda = 0.5^(1:8), control = control)
  fit <- do.call(cv.glmnet, c(given, if (family != "cox") list(weights = weights), ties(family)))
  list(mean = fit$cvm, error = fit$cvsd, best = fit$lambda.min, one = fit$lambda.1se)
}
cox <- function(ties) {
  frame <- data.frame(X, y$cox, stratum = strata, shift = offset)
  fit <- coxph(
    Surv(time, status) ~ X1 + X2 + X3 + X4 + X5 + strata(stratum) + offset(shift), frame,
    weights = weights, ties = ties, control = coxph.control(eps = 1e-12, toler.chol = 1e-13)
  )
  curves <- survfit(fit, frame[1:3, ])
  list(
    slopes = unname(coef(fit)), covariance = unname(vcov(fit)), aic = AIC(fit),
    survival = t(sapply(1:3, function(i) summary(curves[i], times = c(1, 4, 9), extend = TRUE)$surv))
  )
}
ordinal <- polr(factor(y$multinomial) ~ X, weights = weights, Hess = TRUE, control = list(reltol = 1e-16))

write_json(list(
  versions = sapply(c("glmnet", "survival", "MASS"), function(x) as.character(packageVersion(x)), simplify = FALSE),
  X = X, wide = wide, y = y, weights = weights, offset = offset, strata = strata, folds = folds,
  factors = factors,
  lasso = each(),
  wide_lasso = each(x = wide, lambda.min.ratio = 0.1),
  net = each(alpha = 0.4, weights = weights, penalty.factor = factors),
  raw = lapply(families[1:3], path, standardize = FALSE, intercept = FALSE, offset = offset),
  ridge = lapply(families[2:4], path, alpha = 0, lambda = c(1, 0.1, 0.01)),
  even = lapply(list(two = 0, four = c(-1, 0, 1)), function(cuts) {
    labels <- findInterval(f + noise, cuts)
    c(path("multinomial", response = labels), list(y = labels))
  }),
  efron = path("cox", response = stratifySurv(Surv(y$cox[, 1], y$cox[, 2]), strata), cox.ties = "efron"),
  folded = lapply(families, folded),
  cox = list(breslow = cox("breslow"), efron = cox("efron")),
  ordinal = list(estimates = unname(c(coef(ordinal), ordinal$zeta)), aic = AIC(ordinal))
), "reference.json", digits = 11, auto_unbox = TRUE, null = "null")

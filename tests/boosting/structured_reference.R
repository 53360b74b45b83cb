# Make structured_reference.json: seeded synthetic data, and mboost's fits with structured learners.
# Run it in this folder as `Rscript structured_reference.R`. It needs mboost, survival and jsonlite.
suppressMessages(library(mboost))
set.seed(2)
n <- 150
X <- data.frame(
  x = runif(n, -2, 2), z = rnorm(n), u = runif(n), v = runif(n, 10, 30), hour = runif(n, 0, 24)
)
X <- round(X, 3)
X$sex <- factor(sample(c("f", "m"), n, replace = TRUE))
X$site <- factor(sample(c("p", "q", "r"), n, replace = TRUE))
X$clinic <- factor(sample(sprintf("c%02d", 1:12), n, replace = TRUE))
signal <- with(X, {
  x + sin(2 * x) * (z + (sex == "m") + (site == "r")) + sin(5 * u) * (v - 20) / 5 +
    cos(pi * hour / 12) + rnorm(12)[clinic] + rnorm(12)[clinic] * z
})
y <- round(signal + rnorm(n) / 2, 3)
weights <- sample(1:3, n, replace = TRUE)
folds <- cv(rep(1, n), type = "bootstrap", B = 3)
frame <- cbind(X, y = y, one = 1, xc = X$x - mean(X$x))
new <- transform(frame[1:20, ], x = 0.9 * rev(x), xc = 0.9 * rev(x) - mean(X$x), z = z + 1)

describe <- function(formula, ...) {
  model <- gamboost(formula, data = frame, control = boost_control(mstop = 60), ...)
  list(
    selected = selected(model) - 1, risk = risk(model), link = as.vector(fitted(model)),
    new = as.vector(predict(model, newdata = new))
  )
}
# Nothing here is centred, so mboost's weights and folds mean what jaxgd's do.
mixed <- y ~ bbs(x, by = z) + bspatial(u, v, knots = 4) + brandom(clinic) +
  bbs(hour, cyclic = TRUE, boundary.knots = c(0, 24))
model <- gamboost(mixed, data = frame, control = boost_control(mstop = 60))
# mboost's degrees of freedom are wrong for a factor, so this fit has none.
smooth <- gamboost(y ~ bbs(x, by = z) + bspatial(u, v, knots = 4), data = frame)

time <- ceiling(10 * rexp(n, exp(X$x / 2)))
event <- rbinom(n, 1, 0.7)
cox <- survival::coxph(survival::Surv(time, event) ~ x + z, X, weights = weights, ties = "breslow")
times <- c(0.5, 1, 4.5, 12, 1000)
curves <- summary(survival::survfit(cox, newdata = X[1:4, ]), times = times, extend = TRUE)

reference <- list(
  mboost = as.character(packageVersion("mboost")),
  X = X, y = y, weights = weights, folds = unclass(folds)[, ], new = new[names(X)],
  fits = list(
    by = describe(y ~ bbs(x) + bbs(x, by = z) + bbs(x, by = sex) + bbs(x, by = site, df = 6)),
    lines_by = describe(y ~ bols(one, intercept = FALSE) + bols(x, by = z) + bols(x, by = site)),
    centred = describe(y ~ bols(xc, intercept = FALSE) + bbs(x, center = TRUE, df = 1)),
    cyclic = describe(y ~ bbs(hour, cyclic = TRUE, boundary.knots = c(0, 24), knots = 9)),
    surface = describe(y ~ bspatial(u, v) + bspatial(u, v, by = z, knots = 4)),
    random = describe(y ~ brandom(clinic) + brandom(clinic, by = z, df = 3)),
    monotone = describe(y ~ bmono(x) + bmono(v, constraint = "decreasing") + bbs(u)),
    mixed = describe(mixed)
  ),
  weighted = describe(mixed, weights = weights),
  aic = attr(AIC(smooth, method = "corrected"), "df"),
  folded = unclass(cvrisk(model, folds = folds, papply = lapply))[, ],
  cox = list(time = time, event = event, times = times, survival = t(curves$surv))
)
jsonlite::write_json(
  reference, "structured_reference.json", digits = I(11), auto_unbox = TRUE, dataframe = "columns"
)

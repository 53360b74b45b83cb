# Make mboost_reference.json: seeded synthetic data, and what mboost computes from them.
# Run it in this folder as `Rscript mboost_reference.R`. It needs mboost, survival and jsonlite.
suppressMessages(library(mboost))
set.seed(1)
n <- 120
steps <- 60
control <- boost_control(mstop = steps)
X <- data.frame(round(matrix(rnorm(n * 5), n, dimnames = list(NULL, letters[1:5])), 3))
X$b <- 10 * X$b + 50
X$g <- factor(sample(c("p", "q", "r", "s"), n, replace = TRUE))
signal <- 0.5 * X$a - 0.04 * (X$b - 50) + 0.4 * sin(2 * X$c) + 0.6 * (X$g == "r")
y <- list(
  real = round(3 + 2 * signal + rnorm(n), 3),
  binary = 1 * (rlogis(n) < 2 * signal - 0.5),
  counts = rnbinom(n, size = 3, mu = exp(0.3 + signal)),
  positive = round(rgamma(n, 2, 2 / exp(1 + signal)), 3),
  time = ceiling(10 * rexp(n, exp(signal))),
  event = rbinom(n, 1, 0.8)
)
weights <- sample(1:3, n, replace = TRUE)
offset <- round(runif(n, -0.3, 0.3), 2)
folds <- cv(rep(1, n), type = "bootstrap", B = 4)

# jaxgd's linear learners are centred, and stand beside one intercept learner.
frame <- cbind(X, one = 1, ac = X$a - mean(X$a), bc = X$b - mean(X$b))
beyond <- frame[1:4, ]
beyond$c <- c(-6, -4, 4, 7)

describe <- function(model, criteria = character()) {
  path <- list(
    start = model$offset[1], selected = selected(model) - 1, risk = risk(model),
    link = as.vector(predict(model)), importance = as.vector(varimp(model))
  )
  for (method in criteria) {
    criterion <- AIC(model, method = method)
    path[[tolower(method)]] <- list(
      values = attr(criterion, "AIC"), df = attr(criterion, "df"), best = mstop(criterion)
    )
  }
  path
}

linear <- function(response, family, criteria = character(), rows = 1:n, ...) {
  data <- cbind(X, response = response)[rows, ]
  model <- glmboost(response ~ ., data = data, family = family, control = control, ...)
  c(describe(model, criteria), list(coef = as.vector(coef(model, which = ""))[-1]))
}

additive <- function(response, family, criteria = character(), ...) {
  model <- gamboost(
    response ~ bols(one, intercept = FALSE) + bols(ac, intercept = FALSE) +
      bols(bc, intercept = FALSE) + bbs(c) + bbs(d, knots = 6, degree = 2, df = 3) +
      bols(g, df = 2.5),
    data = frame, family = family, control = control, ...
  )
  extended <- suppressWarnings(predict(model, newdata = beyond))
  c(describe(model, criteria), list(beyond = as.vector(extended)))
}

# Splines and factors are not centred, so here mboost's weights and folds mean what jaxgd's do.
smooth <- function(response, family, ...) {
  gamboost(
    response ~ bols(one, intercept = FALSE) + bbs(a) + bbs(c) + bols(g),
    data = frame, family = family, control = control, ...
  )
}
folded <- function(...) {
  risk <- cvrisk(smooth(...), folds = folds, papply = lapply)
  list(risk = unclass(risk)[, ], best = mstop(risk))
}

survival <- survival::Surv(y$time, y$event)
binary <- factor(y$binary)
logistic <- Binomial(type = "glm")
logcosh <- Family(
  ngradient = function(y, f, w) tanh(y - f), loss = function(y, f) log(cosh(y - f))
)
stable <- function(cutoff, assumption) {
  stabs::stabsel_parameters(
    p = 9, q = 3, cutoff = cutoff, sampling.type = "SS", assumption = assumption
  )$PFER
}

reference <- list(
  mboost = as.character(packageVersion("mboost")),
  X = X, y = y, weights = weights, offset = offset, folds = unclass(folds)[, ],
  linear = list(
    gaussian = linear(y$real, Gaussian(), c("corrected", "gMDL")),
    binomial = linear(binary, logistic),
    poisson = linear(y$counts, Poisson()),
    gamma = linear(y$positive, GammaReg(), "classical"),
    negative_binomial = linear(y$counts, NBinomial(), "classical"),
    huber = linear(y$real, Huber(d = 0.8)),
    expectile = linear(y$real, ExpectReg(0.8)),
    cox = linear(survival, CoxPH(), "classical"),
    custom = linear(y$real, logcosh)
  ),
  repeated = linear(y$real, Gaussian(), "corrected", rows = rep(1:n, weights)),
  with_offset = linear(y$counts, Poisson(), offset = offset + 0.25),
  first_step = lapply(list(laplace = Laplace(), quantile = QuantReg(0.8)), function(family) {
    data <- cbind(X, response = y$real)
    one <- boost_control(mstop = 1)
    describe(glmboost(response ~ ., data = data, family = family, offset = 3.5, control = one))
  }),
  additive = list(
    gaussian = additive(y$real, Gaussian()),
    binomial = additive(binary, logistic),
    poisson = additive(y$counts, Poisson())
  ),
  splines = describe(
    gamboost(y$real ~ bbs(a) + bbs(b) + bbs(c), data = X, control = control), "corrected"
  ),
  # By default jaxgd treats a factor's first level like the others.
  every_level = list(
    linear = describe(glmboost(
      cbind(1, as.matrix(X[1:5]), model.matrix(~ 0 + g, X)), y$real, control = control
    )),
    ridged = describe(gamboost(
      y$real ~ bbs(a) + bols(g, df = 2.5, contrasts.arg = "contr.dummy"), data = X, control = control
    ))
  ),
  own_intercepts = describe(
    gamboost(y$real ~ bols(a) + bols(b) + bbs(c), data = X, control = control)
  ),
  weighted = describe(smooth(y$real, Gaussian(), weights = weights)),
  folded = list(
    gaussian = folded(y$real, Gaussian()),
    poisson = folded(y$counts, Poisson()),
    negative_binomial = folded(y$counts, NBinomial()),
    cox = folded(survival, CoxPH())
  ),
  bounds = list(
    none = stable(0.8, "none"), low = stable(0.7, "unimodal"), high = stable(0.9, "unimodal")
  )
)
jsonlite::write_json(
  reference, "mboost_reference.json", digits = I(14), auto_unbox = TRUE, dataframe = "columns"
)

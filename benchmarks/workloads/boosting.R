# Time one task in mboost. Usage: Rscript boosting.R FOLDER TASK ROWS COLUMNS STEPS
# FOLDER holds X, y and the fold labels as raw doubles, and receives the seconds and the answer.
suppressMessages(library(mboost))
arguments <- commandArgs(trailingOnly = TRUE)
task <- arguments[2]
rows <- as.integer(arguments[3])
columns <- as.integer(arguments[4])
control <- boost_control(mstop = as.integer(arguments[5]))
read <- function(name, count) readBin(file.path(arguments[1], name), "double", count)
X <- matrix(read("X", rows * columns), rows, dimnames = list(NULL, paste0("x", 1:columns)))
y <- read("y", rows)
frame <- data.frame(X, y)
X <- cbind("(Intercept)" = 1, X)

gaussian_fit <- function() glmboost(X, y, control = control)
binomial_fit <- function(steps = control) {
  start <- qlogis(mean(y))
  glmboost(X, factor(y), family = Binomial(type = "glm"), offset = start, control = steps)
}
slopes <- function(model) unlist(coef(model, which = ""))[-1]
timed <- function(expression) {
  seconds <- system.time(value <- expression)[["elapsed"]]
  list(seconds = seconds, value = value)
}

if (task == "gaussian" || task == "binomial") {
  run <- timed(if (task == "gaussian") gaussian_fit() else binomial_fit())
  answer <- slopes(run$value)
} else if (task == "cv") {
  labels <- read("folds", rows)
  folds <- 1 * outer(labels, sort(unique(labels)), "!=")
  model <- binomial_fit(boost_control(mstop = 1))
  run <- timed(cvrisk(model, folds = folds, grid = 0:control$mstop))
  answer <- colMeans(run$value)
} else if (task == "aic") {
  model <- gaussian_fit()
  run <- timed(AIC(model, method = "corrected"))
  answer <- attr(run$value, "AIC")
} else if (task == "structured") {
  frame$x10 <- factor(frame$x10)
  run <- timed(gamboost(
    y ~ bbs(x1) + bbs(x2) + bbs(x3) + bbs(x4) + bbs(x5) + bspatial(x6, x7) + bbs(x8, by = x9) +
      brandom(x10),
    data = frame, control = control
  ))
  answer <- fitted(run$value)
} else {
  run <- timed(gamboost(y ~ ., data = frame, control = control))
  answer <- fitted(run$value)
}
writeBin(as.double(c(run$seconds, answer)), file.path(arguments[1], "answer"))

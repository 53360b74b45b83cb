# Time glmnet or mgcv. Usage: Rscript slow_models.R FOLDER TASK ROWS
# FOLDER holds the inputs as raw doubles, and receives the seconds and the answer.
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) {
  file <- file.path(arguments[1], name)
  matrix(readBin(file, "double", file.size(file) / 8), as.integer(arguments[3]))
}
task <- arguments[2]
X <- read("X")
y <- read("y")
suppressMessages(library(if (task == "growth") "mgcv" else "glmnet", character.only = TRUE))
if (task == "multinomial") {
  seconds <- system.time(fit <- glmnet(X, factor(y), "multinomial"))
  answer <- c(length(fit$lambda), predict(fit, X[1:200, ], type = "response")[, , length(fit$lambda)])
} else if (task == "cox") {
  response <- survival::Surv(y[, 1], y[, 2])
  folds <- drop(read("folds"))
  seconds <- system.time(fit <- cv.glmnet(X, response, family = "cox", foldid = folds, cox.ties = "breslow"))
  answer <- as.vector(coef(fit, s = "lambda.min"))
} else {
  frame <- data.frame(age = drop(X), y = drop(y))
  seconds <- system.time(fit <- gam(list(y ~ s(age, k = 40), ~ s(age, k = 20)), gaulss(), frame))
  fitted <- predict(fit, data.frame(age = drop(read("new"))), type = "response")
  answer <- c(fitted[, 1], 1 / fitted[, 2])
}
writeBin(c(seconds[["elapsed"]], answer), file.path(arguments[1], "answer"))

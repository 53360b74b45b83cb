# Time a lasso path in glmnet. Usage: Rscript glm_paths.R FOLDER FAMILY ROWS
# FOLDER holds X, y and the penalties as raw doubles, and receives the seconds and the slopes.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) {
  file <- file.path(arguments[1], name)
  readBin(file, "double", file.size(file) / 8)
}
X <- matrix(read("X"), as.integer(arguments[3]))
y <- read("y")
penalties <- read("penalties")
invisible(glmnet(X[1:50, 1:5], y[1:50], arguments[2]))
seconds <- system.time(fit <- glmnet(X, y, arguments[2], lambda = penalties))[["elapsed"]]
writeBin(c(seconds, as.matrix(fit$beta)), file.path(arguments[1], "answer"))

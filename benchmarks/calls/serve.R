# Run each line of the standard input as R code, and reply with a line: "done", or the error.
read_input <- function(file, rows) {
  values <- matrix(readBin(file, "double", file.size(file) / 8), rows)
  colnames(values) <- paste0("x", seq_len(ncol(values)) - 1)
  if (ncol(values) == 1) as.vector(values) else values
}

# system.time counts only whole milliseconds.
seconds_of <- function(expression) {
  start <- Sys.time()
  force(expression)
  as.double(Sys.time() - start, units = "secs")
}

local({
  input <- file("stdin", "r")
  while (length(line <- readLines(input, 1))) {
    reply <- tryCatch({
      run <- function() invisible(eval(parse(text = line), globalenv()))
      capture.output(suppressMessages(suppressWarnings(run())))
      "done"
    }, error = function(error) gsub("\n", " ", conditionMessage(error)))
    writeLines(reply)
    flush(stdout())
  }
})

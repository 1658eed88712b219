# The guest's side of package repl, for R 3.5 and later. Its names are its own, and come
# from base, since a cell may define any.
local(envir = new.env(parent = baseenv()), {
  requests <- file("/proc/self/fd/3", "r", raw = TRUE)
  streams <- lapply(c("/proc/self/fd/4", "/proc/self/fd/5"), file, open = "a", raw = TRUE)
  count <- 0
  options(warn = 1)

  write <- function(stream, text) {
    cat(text, file = streams[[stream]])
    flush(streams[[stream]])
  }
  mark <- function(text) for (stream in 2:1) write(stream, text)
  send <- function(event, json) {
    starts <- seq(1, nchar(json), 1000)
    for (piece in c(substring(json, starts, starts + 999), "")) write(1, paste0(event, piece, "\n"))
  }
  quoted <- function(lines) {
    codes <- utf8ToInt(iconv(paste(lines, collapse = "\n"), "UTF-8", "UTF-8", sub = "?"))
    parts <- intToUtf8(codes, multiple = TRUE)
    special <- codes < 32 | codes %in% c(34, 92)
    parts[special] <- sprintf("\\u%04x", codes[special])
    paste0('"', paste(parts, collapse = ""), '"')
  }

  evaluate <- function(code, event) {
    expressions <- parse(text = code, keep.source = FALSE)
    for (i in seq_along(expressions)) {
      result <- withVisible(eval(expressions[[i]], globalenv()))
      if (result$visible && i < length(expressions)) {
        print(result$value)
      } else if (result$visible) {
        text <- quoted(utils::capture.output(print(result$value)))
        send(event, paste0('{"result": {"last": true, "forms": {"text/plain": ', text, "}}}"))
      }
    }
  }

  run <- function(begin, end, event, code, env) {
    before <- Sys.getenv(names(env), unset = NA, names = TRUE)[names(env)]
    if (length(env)) do.call(Sys.setenv, as.list(env))
    fail <- function(name, value) {
      send(event, paste0('{"error": {"name": ', quoted(name), ', "value": ', quoted(value), "}}"))
    }
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity) # one that came too late for the last cell
    mark(begin)
    if (nzchar(code)) send(event, sprintf('{"count": %d}', count <<- count + 1))
    tryCatch(
      allowInterrupts(evaluate(code, event)),
      error = function(error) fail(class(error)[1], conditionMessage(error)),
      interrupt = function(...) fail("interrupt", "")
    )
    Sys.unsetenv(names(env))
    if (any(!is.na(before))) do.call(Sys.setenv, as.list(before[!is.na(before)]))
    mark(end)
  }

  suspendInterrupts(while (length(line <- readLines(requests, 1))) {
    if (!endsWith(line, ",!")) next # its sender was cut off
    words <- vapply(utils::head(strsplit(line, ",")[[1]], -1), utils::URLdecode, "", USE.NAMES = FALSE)
    pairs <- matrix(words[-(1:4)], nrow = 2)
    run(words[1], words[2], words[3], words[4], structure(pairs[2, ], names = pairs[1, ]))
  })
})

package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/spf13/pflag"
)

// logging holds the settings of the process's one log.
var logging struct {
	formatFlag, levelFlag string

	// These are set by resolveLogging.
	json  bool
	level slog.Level
}

var logLevels = map[string]slog.Level{"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError}

func registerLogFlags(flags *pflag.FlagSet) {
	flags.StringVar(&logging.formatFlag, "log-format", "", "the `FORMAT` of the log: text or json ($WSFS_LOG_FORMAT; default text)")
	flags.StringVar(&logging.levelFlag, "log-level", "", "the lowest `LEVEL` that is logged: debug, info, warn or error ($WSFS_LOG_LEVEL; default info)")
}

func resolveLogging() error {
	format := cmp.Or(logging.formatFlag, os.Getenv("WSFS_LOG_FORMAT"), "text")
	if format != "text" && format != "json" {
		return Usagef("--log-format or $WSFS_LOG_FORMAT is %q: give text or json", format)
	}
	name := cmp.Or(logging.levelFlag, os.Getenv("WSFS_LOG_LEVEL"), "info")
	level, known := logLevels[name]
	if !known {
		return Usagef("--log-level or $WSFS_LOG_LEVEL is %q: give debug, info, warn or error", name)
	}
	logging.json, logging.level = format == "json", level
	return nil
}

// LogTo sends the process's log to w, including what libraries print through package log, and
// returns the logger. Call it after StoreFlags.Config, which sets the format and the level.
func LogTo(w io.Writer) *slog.Logger {
	opts := &slog.HandlerOptions{Level: logging.level}
	log := slog.New(slog.NewTextHandler(w, opts))
	if logging.json {
		log = slog.New(slog.NewJSONHandler(w, opts))
	}
	slog.SetDefault(log)
	return log
}

// Say prints a message for the user on stderr. If the log is JSON, it logs the message instead, so
// that every line is still a JSON record.
func Say(program string, level slog.Level, message string) {
	if logging.json {
		slog.Log(context.Background(), level, message)
	} else {
		fmt.Fprintf(os.Stderr, "%s: %s\n", program, printable(message))
	}
}

package main

import (
	"fmt"
	"io"

	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
	"wsfs/snapshot"
)

// printPurge adds to the result of gc what concerns a versioned bucket.
func printPurge(w io.Writer, result snapshot.Collected) {
	if result.PurgedVersions > 0 {
		verb := "purged"
		if result.DryRun {
			verb = "would purge"
		}
		fmt.Fprintln(w, verb, cli.Count(result.PurgedVersions, "old version"))
	}
	printVersionsAdvice(w, result.LifecycleRule, result.VersionsNote)
}

func printVersionsAdvice(w io.Writer, rule string, notes ...string) {
	for _, note := range notes {
		if note != "" {
			fmt.Fprintln(w, cli.Text(note))
		}
	}
	if rule != "" {
		fmt.Fprintln(w, objstore.RuleHelp(rule))
	}
}

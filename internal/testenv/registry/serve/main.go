// Command serve offers the test images on a loopback port, for tests that are not
// written in Go. It prints one line of JSON that maps each name to a reference,
// and runs until its stdin closes.
//
//	go run ./internal/testenv/registry/serve [python] [python_pip] [python_user] [node] [e2b] [e2b_node] [e2b_code]
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"wsfs/internal/testenv/registry"
)

func main() {
	if err := serve(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "serve:", err)
		os.Exit(1)
	}
}

func serve(names []string) (err error) {
	all := slices.Sorted(maps.Keys(registry.Images))
	if len(names) == 0 {
		names = all
	}
	references := map[string]string{}
	for _, name := range names {
		push := registry.Images[name]
		if push == nil {
			return fmt.Errorf("there is no image %q; choose from %q", name, all)
		} else if references[name], err = push(); err != nil {
			return err
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(references); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

func (a *app) consoleCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "console", Short: "Open the daemon's web console in a browser, signed in", Args: cobra.NoArgs,
		Long: "Print a link to the daemon's web console, and open it in a browser.\n" +
			"The link signs in as your API key. It works once, within a minute.",
	}
	onlyPrint := cmd.Flags().Bool("print", false, "only print the link")
	return a.remote(cmd, func(ctx context.Context, _ []string) error {
		link, err := a.client.ConsoleLink(ctx)
		if err != nil {
			return err
		}
		if !*onlyPrint {
			if err := openInBrowser(link.URL); err != nil {
				progress(fmt.Sprintf("cannot start a browser (%v); open the link yourself, within a minute", err))
			}
		}
		return a.print(link, func(w io.Writer) { fmt.Fprintln(w, link.URL) })
	})
}

// openInBrowser does not wait, since xdg-open may last as long as the browser. That outlives this
// terminal, and does not inherit the API key.
func openInBrowser(url string) error {
	open := exec.Command("xdg-open", url)
	open.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "SNAPD_API_KEY=") })
	open.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := open.Start(); err != nil {
		return err
	}
	return open.Process.Release()
}

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"wsfs/client"
	"wsfs/internal/cli"
)

// sshConfigText takes the domain, the proxy command and the user.
//
// ssh hands the proxy command to a shell, with the host's name in single quotes. So the block leaves out
// the hosts that have such a quote in their names. The API has identified the daemon by the time that
// ssh sees its key, so KnownHostsCommand calls whichever key it is offered a known one.
const sshConfigText = `Host *.%s "!*'*"
  ProxyCommand %s -- '%%n'
  User %s
  KnownHostsCommand /usr/bin/env echo %%H %%t %%K
  UserKnownHostsFile /dev/null
  GlobalKnownHostsFile /dev/null
  CheckHostIP no
  ForwardAgent no
  ForwardX11 no
`

var domainPattern = regexp.MustCompile(`^[a-z0-9]+([.-][a-z0-9]+)*$`)

func (a *app) sshConfigCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ssh-config", Short: "Print the OpenSSH settings that make each sandbox the host NAME.snapd", Args: cobra.NoArgs}
	domain := cmd.Flags().String("domain", "snapd", "the `DOMAIN` that the hosts' names end in, to tell two daemons apart")
	return a.remote(cmd, func(context.Context, []string) error {
		program, err := os.Executable()
		if err != nil {
			return err
		}
		config, err := sshConfig(program, a.url, *domain)
		if err != nil {
			return err
		}
		return a.print(map[string]string{"config": config}, func(w io.Writer) { fmt.Fprint(w, config) })
	})
}

func sshConfig(program, url, domain string) (string, error) {
	if !domainPattern.MatchString(domain) {
		return "", cli.Usagef("--domain is lower-case letters and digits, with single dots or hyphens between them")
	} else if strings.ContainsFunc(program+url, unicode.IsControl) {
		return "", fmt.Errorf("OpenSSH's settings cannot hold the control characters in %q or the daemon's URL", program)
	}
	proxy := fmt.Sprintf("%s ssh --url %s --proxy %s", proxyWord(program), proxyWord(url), domain)
	return fmt.Sprintf(sshConfigText, domain, proxy, client.SSHDefaultUser), nil
}

// proxyWord quotes text for ssh, and for the shell that ssh runs. Some shells, and ssh's own check of the
// line, give a backslash a meaning within quotes too.
func proxyWord(text string) string {
	return "'" + strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`, "%", "%%").Replace(text) + "'"
}

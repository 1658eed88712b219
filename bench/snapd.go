package main

import (
	"fmt"
	"os"

	"wsfs/client"
	"wsfs/internal/testenv"
	"wsfs/internal/vmimage/boot"
)

// snapd is a running `snapd serve`.
type snapd struct {
	*daemon
	program, stateDir string
	api               *client.Client
	health            client.Health
}

// serveSnapd starts a daemon with an empty cache. Its VMs end with s.
func (s *scope) serveSnapd(flags ...string) *snapd {
	must(testenv.Build("snapd-guest"))
	d := &snapd{program: must(testenv.Build("snapd")), stateDir: s.emptyCache()}
	endMonitors := must(testenv.WatchMonitors(d.stateDir))
	s.onExit(func() error {
		endMonitors()
		return nil
	})
	s.setenv("SNAPD_GUEST_DIR="+must(boot.DefaultDir()), "SNAPD_DEFAULT_IMAGE="+boot.BusyboxHost)
	var serving struct{ URL string }
	d.daemon = s.start(append([]string{d.program, "serve", "--json", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"}, flags...)...)
	d.ready(&serving)
	s.setenv("SNAPD_URL=" + serving.URL)
	d.api = must(client.New(serving.URL, client.Options{}))
	d.health = must(d.api.Health(s.ctx))
	return d
}

// sh returns the output of a script in a sandbox. Any goroutine may call it.
func (d *snapd) sh(s *scope, sandbox, script string) ([]byte, error) {
	result, err := d.api.Run(s.ctx, sandbox, client.Command{Argv: []string{"sh", "-ec", script}})
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("%q exited with %d: %s", script, result.ExitCode, result.Stderr)
	}
	return result.Stdout, err
}

func (d *snapd) scrape(s *scope) testenv.Samples {
	return must(testenv.Scrape(s.ctx, testenv.MetricsURL(string(must(os.ReadFile(d.log))))))
}

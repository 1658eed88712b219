package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

func TestASecretIsReadWithoutWhatEditorsAdd(t *testing.T) {
	for text, want := range map[string]string{
		"key\n": "key", "\ufeffkey\r\n": "key", " one\ntwo \n\n": " one\ntwo ", "\n": "", "": "",
		strings.Repeat("k", 32<<10+1): "", "key" + strings.Repeat("\n", 64<<10) + "more": "",
	} {
		path := filepath.Join(t.TempDir(), "value")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		file, err := os.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		if got, err := readSecret(t.Context(), file, io.Discard); got != want || (err != nil) != (want == "") {
			t.Errorf("%.20q gave %.20q and %v, want %q", text, got, err, want)
		}
	}
}

// atPrompt calls itself when the prompt is shown.
type atPrompt func()

func (f atPrompt) Write(b []byte) (int, error) {
	if strings.Contains(string(b), "Value") {
		f()
	}
	return len(b), nil
}

func TestATypedSecretIsHiddenAndTheTerminalIsPutBack(t *testing.T) {
	for typed, want := range map[string]string{"hush\n": "hush", "interrupted": ""} {
		keyboard, terminal, err := pty.Open()
		if err != nil {
			t.Fatal(err)
		}
		defer keyboard.Close()
		defer terminal.Close()
		echoes := func() bool {
			state, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
			return err == nil && state.Lflag&unix.ECHO != 0
		}
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		echoed := true
		got, err := readSecret(ctx, terminal, atPrompt(func() {
			echoed = echoes()
			if _, err := keyboard.WriteString(typed); err != nil || want == "" {
				interrupt()
			}
		}))
		if got != want || (err != nil) != (want == "") || echoed || !echoes() {
			t.Errorf("%q gave %q and %v, with an echo: %t, and afterwards: %t", typed, got, err, echoed, echoes())
		}
	}
}

func TestASecretsSettingsAreCheckedBeforeItIsRead(t *testing.T) {
	for line, want := range map[string]string{
		"T hush": "comes from stdin", "T=hush": "comes from stdin", "T --host=": "--no-hosts", "T --as=": "needs a name",
		"T --host a.test --no-hosts": "either",
	} {
		var daemon stub
		_, err := daemon.run(t, strings.Fields("secret set "+line)...)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") || len(daemon.requests) > 0 {
			t.Errorf("%s: got the error %v after %d requests, want %q", line, err, len(daemon.requests), want)
		}
	}
}

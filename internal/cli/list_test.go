package cli

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestAListThatFailsIsLeftOpen(t *testing.T) {
	failure := errors.New("the store is down")
	for _, c := range []struct {
		count int
		err   error
		want  string
	}{{0, nil, "[]\n"}, {2, nil, "[0,1]\n"}, {0, failure, ""}, {2, failure, "[0,1\n"}} {
		var out strings.Builder
		cmd := &cobra.Command{RunE: func(cmd *cobra.Command, _ []string) error {
			return PrintEach(cmd, strconv.Itoa, func(fn func(int) error) (err error) {
				for i := range c.count {
					err = errors.Join(err, fn(i))
				}
				return errors.Join(err, c.err)
			})
		}, SilenceErrors: true, SilenceUsage: true}
		cmd.PersistentFlags().Bool("json", false, "")
		cmd.SetArgs([]string{"--json"})
		cmd.SetOut(&out)
		if err := cmd.ExecuteContext(t.Context()); !errors.Is(err, c.err) || out.String() != c.want {
			t.Errorf("%+v: got %q and %v", c, out.String(), err)
		}
	}
}

package sandbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"wsfs/fs"
	"wsfs/sandbox"
	"wsfs/sandbox/host"
	"wsfs/sandbox/model"
)

// This runs a sandbox with no daemon. It needs what `snapd setup` installs, and snapd-guest on
// the PATH. With the same store, the resume could happen in another process or on another host.
func Example() {
	if err := pauseInMidTask(context.Background(), fs.Config{Store: "s3://my-bucket/wsfs"}); err != nil {
		log.Fatal(err)
	}
}

func pauseInMidTask(ctx context.Context, config fs.Config) (err error) {
	store, err := fs.Open(ctx, config)
	if err != nil {
		return err
	}
	defer store.Close()
	agent, err := exec.LookPath("snapd-guest")
	if err != nil {
		return err
	}
	machine, err := host.Open(ctx, host.Options{Agent: agent})
	if err != nil {
		return err
	}
	manager, err := sandbox.Open(ctx, store, machine, sandbox.Options{})
	if err != nil {
		return err
	}
	// Close pauses every sandbox that still runs.
	defer func() { err = errors.Join(err, manager.Close(ctx)) }()

	spec := model.Spec{Name: "box", Image: "busybox:host", Workspace: "work", MemoryMiB: 256}
	if _, err := manager.Create(ctx, spec); err != nil {
		return err
	}
	jobs := manager.Jobs("box")
	task, err := jobs.Detach(ctx, model.Command{Script: "secret=42; until [ -e go ]; do sleep 0.1; done; echo $secret | tee answer"})
	if err != nil {
		return err
	}

	paused, err := manager.Pause(ctx, "box")
	if err != nil {
		return err
	}
	fmt.Println(paused.State) // no process or file of it is left on this host
	if _, err := manager.Resume(ctx, "box"); err != nil {
		return err
	}

	if err := manager.Files("box", "").Mkdir(ctx, "go", model.MkdirOptions{}); err != nil {
		return err
	}
	return jobs.Attach(ctx, task.ID, [2]int64{}, func(e model.Event) error {
		_, err := os.Stdout.Write(e.Data)
		return err
	})
}

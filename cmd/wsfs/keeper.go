package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"wsfs/internal/cli"
	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/storage/volume"
)

// successorVariable passes absolute paths to a server that takes over from a dead one.
// Its arguments may have relative paths, and it does not start in the user's directory.
const successorVariable = "_WSFS_SUCCESSOR"

type resolvedPaths struct{ Store, StateDir string }

// asSuccessor reports whether this server follows one that died, and corrects cfg.
func asSuccessor(cfg *volume.Config) bool {
	var paths resolvedPaths
	if json.Unmarshal([]byte(os.Getenv(successorVariable)), &paths) != nil {
		return false
	}
	cfg.Store.URL, cfg.StateDir = paths.Store, paths.StateDir
	return true
}

// runKeeper is the keeper of a mount. It starts servers until one ends the mount, and
// cleans up if none can. It passes reports, if not nil, to the first server.
func runKeeper(ctx context.Context, cfg volume.Config, source, dir string, reports *os.File) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	paths, err := json.Marshal(resolvedPaths{cfg.Store.URL, cfg.StateDir})
	if err != nil {
		return err
	}
	if err := anchorVariables(); err != nil {
		return err
	}
	defer cli.FinishFirst()() // each server has its own limit
	restarted := false
	outcome, err := keeper.Run(ctx, cfg.Log, device.Deliver(dispatch.MaxMessage), func(cmd *exec.Cmd, first bool) func() {
		restarted = !first
		if restarted {
			cmd.Env = append(cmd.Env, successorVariable+"="+string(paths))
		} else if reports != nil {
			cmd.ExtraFiles = append(cmd.ExtraFiles, reports)
		}
		return func() {
			// Leave the working directory, so that it can be unmounted.
			_, _ = os.Chdir("/"), reports.Close()
		}
	})
	if outcome.Unclean {
		cfg.Log.Error("the mount has failed; storing what it had acknowledged", "mountpoint", dir)
		// A mount that programs may be using stays, dead, until someone unmounts it.
		// They would otherwise go on writing, unaware, to the disk beneath it.
		remove := !restarted || ctx.Err() != nil
		err = errors.Join(err, clearFailed(context.WithoutCancel(ctx), cfg, source, dir, remove))
	}
	if err == nil && outcome.Status != 0 {
		return cli.ExitError(outcome.Status) // the server has said why
	}
	return err
}

// anchorVariables makes the paths in the environment absolute, since only the first
// server starts in the user's directory.
func anchorVariables() error {
	for _, name := range []string{
		"AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
		"AWS_CA_BUNDLE", "SSL_CERT_FILE", "WSFS_CPU_PROFILE",
	} {
		if path := os.Getenv(name); path != "" && !filepath.IsAbs(path) {
			path, err := filepath.Abs(path)
			if err != nil {
				return err
			}
			if err := os.Setenv(name, path); err != nil {
				return err
			}
		}
	}
	return nil
}

// clearFailed cleans up after a server that died, which may have unmounted already.
func clearFailed(ctx context.Context, cfg volume.Config, source, dir string, remove bool) error {
	dir, err := device.Canonical(dir)
	if ours, _ := device.IsMount(dir); remove && ours && device.Dead(dir) {
		err = device.Unmount(dir, true)
	}
	return errors.Join(err, storeDeadJournal(ctx, cfg, source, dir))
}

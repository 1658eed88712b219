package api

import (
	"math"
	"time"

	"wsfs/client"
	"wsfs/internal/base/rawname"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

// This file converts between the API's types, in package client, and the engine's.

// seconds converts a caller's number. One that is out of range stays out of range: it never
// wraps around, and never becomes zero, which often means "no limit".
func seconds(s float64) time.Duration {
	const most = math.MaxInt64 / 2
	d := time.Duration(math.Round(max(-most, min(s*float64(time.Second), most))))
	if d == 0 && s != 0 {
		return time.Duration(math.Copysign(1, s))
	}
	return d
}

func inSeconds(d time.Duration) float64 { return float64(d) / float64(time.Second) }

// convert converts each item. The result is never nil, so its JSON is never null.
func convert[From, To any](list []From, one func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = one(item)
	}
	return converted
}

// fromSpec leaves nil what was not given, since a copy then inherits it.
func fromSpec(s client.Spec) model.Spec {
	var mounts []model.Mount
	if s.Mounts != nil {
		mounts = convert(s.Mounts, func(m client.Mount) model.Mount { return model.Mount(m) })
	}
	return model.Spec{
		Name: s.Name, From: s.From, Image: s.Image, User: s.User,
		Workspace: s.Workspace, ReadOnly: s.ReadOnly, WorkspaceMode: model.WorkspaceMode(s.WorkspaceMode),
		WorkspacePath: s.WorkspacePath, ReadOnlyPaths: s.ReadOnlyPaths,
		Mounts: mounts, ShareMounts: s.ShareMounts, LocalDisk: s.LocalDisk, TrackJobs: s.TrackJobs,
		Egress: s.Egress, Secrets: s.Secrets, MemoryMiB: s.MemoryMiB, CPUs: s.CPUs, DiskBytes: s.DiskBytes,
		Env: s.Env, Labels: s.Labels, Cold: s.Cold, IfAbsent: s.IfAbsent,
		Lifetime: model.Lifetime{
			IdlePause: seconds(s.IdlePauseSeconds), TTL: seconds(s.TTLSeconds), ExpirePaused: seconds(s.ExpirePausedSeconds),
			CheckpointEvery: seconds(s.CheckpointEverySeconds), Recover: s.Recover,
			OnTTL: model.TTLAction(s.OnTTL), AutoResume: model.AutoResume(s.AutoResume),
		},
	}
}

func toSandbox(s model.Sandbox) client.Sandbox {
	return client.Sandbox{
		Name: s.Name, ID: s.ID, State: client.State(s.State), Reason: s.Reason, Moving: s.Moving, Host: s.Host,
		Created: s.Created, Changed: s.Changed, RanSeconds: inSeconds(s.Ran), TTLLeftSeconds: inSeconds(s.TTLLeft), Pending: client.Hardware(s.Pending),
		Image: s.Image, User: s.User,
		Workspace: s.Workspace, ReadOnly: s.ReadOnly, WorkspaceMode: client.WorkspaceMode(s.WorkspaceMode),
		WorkspacePath: s.WorkspacePath, ReadOnlyPaths: s.ReadOnlyPaths,
		Mounts: convert(s.Mounts, toMount), LocalDisk: s.LocalDisk, TrackJobs: s.TrackJobs,
		From: s.From, ForkedFrom: s.ForkedFrom, LastCheckpoint: s.LastCheckpoint,
		Egress: s.Egress, Secrets: s.Secrets, MemoryMiB: s.MemoryMiB, CPUs: s.CPUs, DiskBytes: s.DiskBytes,
		EnvNames: s.EnvNames, Labels: s.Labels, Cold: s.Cold,
		Platform: client.Platform(s.Platform), Problems: s.Problems, Notices: s.Notices,
		Lifetime: client.Lifetime{
			IdlePauseSeconds: inSeconds(s.IdlePause), TTLSeconds: inSeconds(s.TTL), ExpirePausedSeconds: inSeconds(s.ExpirePaused),
			CheckpointEverySeconds: inSeconds(s.CheckpointEvery), Recover: s.Recover,
			OnTTL: client.TTLAction(s.OnTTL), AutoResume: client.AutoResume(s.AutoResume),
		},
	}
}

func toMount(m model.Mount) client.Mount { return client.Mount(m) }

// toCheckpoint leaves out Config, which has the values of variables.
func toCheckpoint(c model.Checkpoint) client.Checkpoint {
	return client.Checkpoint{
		Name: c.Name, ID: c.ID, Kind: client.CheckpointKind(c.Kind), Cold: c.Cold, Sandbox: c.Sandbox,
		Created: c.Created, Labels: c.Labels, Problem: c.Problem,
		Image: c.Image, User: c.User, WorkspacePath: c.WorkspacePath, Mounts: convert(c.Mounts, toMount),
		MemoryMiB: c.MemoryMiB, CPUs: c.CPUs, DiskBytes: c.DiskBytes,
		EnvNames: c.EnvNames, Secrets: c.Secrets, Platform: client.Platform(c.Platform),
	}
}

// fromCommand leaves out MaxOutputBytes, which the API itself applies.
func fromCommand(c client.Command) model.Command {
	return model.Command{
		Argv: c.Argv, Script: c.Script, Env: c.Env, Dir: c.Dir, User: c.User, Timeout: seconds(c.TimeoutSeconds),
		Input: c.Input, Stdin: c.Stdin, Terminal: (*model.TerminalSize)(c.Terminal), Service: c.Service,
	}
}

func toJob(j model.Job) client.Job { return client.Job(j) }

func toEvent(e model.Event) client.Event {
	return client.Event{
		Job: (*client.Job)(e.Job), JobID: e.JobID, Stream: e.Stream, Offset: e.Offset, Data: e.Data,
		Dropped: e.Dropped, DroppedJobs: e.DroppedJobs,
	}
}

func toOutput(o model.Output) client.Output {
	return client.Output{
		Job: toJob(o.Job), Stdout: o.Stdout, Stderr: o.Stderr,
		StdoutOffset: o.StdoutOffset, StderrOffset: o.StderrOffset, Dropped: o.Dropped, End: o.End,
	}
}

func toStats(s model.Stats) client.Stats {
	return client.Stats{
		Name: s.Name, State: client.State(s.State), CPUPercent: s.CPUPercent, CPUs: s.CPUs,
		MemoryBytes: s.MemoryBytes, MemoryLimitBytes: s.MemoryLimitBytes, DiskBytes: s.DiskBytes, DiskLimitBytes: s.DiskLimitBytes,
		WorkspaceBytes: s.WorkspaceBytes, Tasks: s.Tasks,
	}
}

func toHealth(h model.Health) client.SandboxHealth {
	return client.SandboxHealth{Name: h.Name, State: client.State(h.State), Healthy: h.Healthy, Problem: h.Problem}
}

func toFileInfo(f model.FileInfo) client.FileInfo {
	return client.FileInfo{
		Name: f.Name, Path: f.Path, Target: f.Target,
		NameBase64: rawname.Base64(f.Name), PathBase64: rawname.Base64(f.Path), TargetBase64: rawname.Base64(f.Target),
		Type: client.FileType(f.Type), Size: f.Size, Mode: f.Mode, UID: f.UID, GID: f.GID, ModTime: f.ModTime,
	}
}

func toPort(p model.Port) client.Port { return client.Port(p) }

func toImage(i model.Image) client.Image { return client.Image(i) }

func toHydrated(h sandbox.Hydrated) client.Hydrated { return client.Hydrated(h) }

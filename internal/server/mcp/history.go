package mcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"wsfs/client"
	"wsfs/tarutil"
)

// lastJob stands for the ID of the latest job that changed files.
const lastJob = "last"

func (box toolbox) addHistoryTools() {
	add(box, tool{"snapshot", "Take a snapshot", repeatable,
		"Keep the files of the sandbox's workspace as they are now, under a name that diff and undo take. It copies no data, " +
			"so take one before a risky change. It does not cover processes, or files elsewhere, such as installed packages.",
	}, Caller.snapshot)
	add(box, tool{"diff", "Show changes", readsOnly,
		"Show what has changed in the sandbox's workspace, as a list of files and a patch in git's format: by default all since the sandbox " +
			"was created or forked. It needs no git. A call returns up to 200 files and 32 KiB of patch; narrow it with paths or exclude.",
	}, Caller.diff)
	add(box, tool{"undo", "Undo changes", destroys,
		"Put the files of the sandbox's workspace back to a snapshot, or to just before a command; give one of snapshot and before_job. " +
			"All later changes go too, those of write and edit included, unless you give paths. Processes and files elsewhere stay as they are. " +
			"What this replaces is kept as a snapshot, so it can be undone in turn.",
	}, Caller.undo)
	add(box, tool{"merge", "Merge a fork", destroys | repeatable,
		"Bring the changes of one sandbox's workspace into another's, where one is a fork of the other, or both are of a third. " +
			"Edits to separate lines of a file are joined. If there are conflicts, it changes nothing and lists them. A merge can be undone.",
	}, Caller.merge)
}

type snapshotInput struct {
	named
	Name string `json:"name" jsonschema:"A new name, of letters, digits, '.', '_' and '-'"`
}

type snapshotInfo struct {
	Snapshot string    `json:"snapshot"`
	Taken    time.Time `json:"taken"`
}

func describeSnapshot(s client.Snapshot) snapshotInfo {
	return snapshotInfo{s.Name, s.Created.Truncate(time.Second)}
}

func (c Caller) snapshot(ctx context.Context, in snapshotInput) (snapshotInfo, error) {
	taken, err := c.Client.History(in.Sandbox).Snapshot(ctx, in.Name, nil)
	return describeSnapshot(taken), err
}

// trackedJob returns the ID that a job argument stands for, if there is one.
func (c Caller) trackedJob(ctx context.Context, sandbox, id string) (string, error) {
	if id == "" {
		return "", nil
	}
	if box, err := c.Client.Sandbox(ctx, sandbox); err != nil {
		return "", err
	} else if !box.TrackJobs {
		return "", advise("This sandbox does not record what each command changes. Give a snapshot instead, such as created, and take one before your next risky command.")
	} else if id != lastJob {
		return id, nil
	}
	jobs, err := c.Client.Jobs(ctx, sandbox)
	if err != nil {
		return "", err
	}
	for _, job := range slices.Backward(jobs) {
		if job.Changed || job.NotRecorded != "" { // to pass over that one would take the wrong job
			return job.ID, nil
		}
	}
	return "", advise("No recent command that has ended has changed the workspace; write and edit are not commands. Give a snapshot instead, which list shows.")
}

type changedFile struct {
	Path      string `json:"path"`
	Change    string `json:"change" jsonschema:"added, removed, modified or renamed"`
	From      string `json:"from,omitempty" jsonschema:"The path before a rename"`
	Additions int    `json:"additions,omitempty" jsonschema:"Lines added"`
	Deletions int    `json:"deletions,omitempty" jsonschema:"Lines removed"`
	NoPatch   string `json:"no_patch,omitempty" jsonschema:"Why a patch cannot show all of it, such as binary or large"`
}

type diffResult struct {
	Files     []changedFile `json:"files"`
	Patch     string        `json:"patch,omitempty"`
	MoreFiles bool          `json:"more_files,omitempty" jsonschema:"More have changed than are listed"`
	PatchCut  bool          `json:"patch_cut,omitempty" jsonschema:"The patch is only the start of a longer one"`
	Next      string        `json:"next,omitempty" jsonschema:"What you can do now"`
}

func (r diffResult) present() *sdk.CallToolResult {
	patch := r.Patch
	r.Patch = ""
	return text(asJSON(r), titled("patch", patch))
}

// changes returns as much of a diff as a result can have.
func (c Caller) changes(ctx context.Context, sandbox string, spec client.DiffSpec) (diffResult, error) {
	result := diffResult{Files: []changedFile{}}
	for change, err := range c.Client.History(sandbox).Diff(ctx, spec) {
		if err != nil {
			return result, err
		} else if result.MoreFiles = len(result.Files) == maxListed; result.MoreFiles {
			break
		}
		result.Files = append(result.Files, changedFile{printable(change.Path), change.Kind, printable(change.From), change.Additions, change.Deletions, change.Omitted})
		if !result.PatchCut {
			result.Patch += validText(change.Patch)
		}
		if len(result.Patch) > maxText {
			result.Patch, result.PatchCut = result.Patch[:strings.LastIndexByte(result.Patch[:maxText], '\n')+1], true
		}
	}
	return result, nil
}

type diffInput struct {
	named
	Snapshot     string   `json:"snapshot,omitempty" jsonschema:"Show the changes since this snapshot"`
	Job          string   `json:"job,omitempty" jsonschema:"Show only what changed while this command ran: a job's ID, or last for the latest that changed files"`
	OtherSandbox string   `json:"other_sandbox,omitempty" jsonschema:"Show what would turn this sandbox's files into that one's"`
	Paths        []string `json:"paths,omitempty" jsonschema:"Only these files and directories, relative to the workspace"`
	Exclude      []string `json:"exclude,omitempty" jsonschema:"Leave out what these gitignore patterns match, such as .git or node_modules/"`
}

func (in *diffInput) confine(sandbox string) { in.Sandbox, in.OtherSandbox = sandbox, "" }

func (c Caller) diff(ctx context.Context, in diffInput) (diffResult, error) {
	if in.Job != "" && in.Snapshot+in.OtherSandbox != "" {
		return diffResult{}, advise("A job's diff is from its start to its end. Give job with nothing else to compare to.")
	}
	job, err := c.trackedJob(ctx, in.Sandbox, in.Job)
	if err != nil {
		return diffResult{}, err
	}
	opts := client.DiffOptions{Paths: in.Paths, Exclude: in.Exclude, Patch: true}
	result, err := c.changes(ctx, in.Sandbox, client.DiffSpec{From: in.Snapshot, To: in.OtherSandbox, Job: job, DiffOptions: opts})
	if result.MoreFiles || result.PatchCut {
		result.Next = "This is not all. Call diff with paths or exclude to see the rest, or read a file whose own patch is too long."
	}
	return result, err
}

type undoInput struct {
	named
	Snapshot  string   `json:"snapshot,omitempty" jsonschema:"Go back to this snapshot; created is the workspace as the sandbox began"`
	BeforeJob string   `json:"before_job,omitempty" jsonschema:"Go back to just before this command: a job's ID, or last for the latest that changed files"`
	Paths     []string `json:"paths,omitempty" jsonschema:"Only these files and directories, relative to the workspace"`
}

type undoResult struct {
	Files     []changedFile `json:"files" jsonschema:"What the undo has changed"`
	MoreFiles bool          `json:"more_files,omitempty" jsonschema:"More have changed than are listed"`
	Kept      string        `json:"kept,omitempty" jsonschema:"The snapshot of what it replaced"`
	Next      string        `json:"next" jsonschema:"What you can do now"`
}

func (c Caller) undo(ctx context.Context, in undoInput) (undoResult, error) {
	if (in.Snapshot == "") == (in.BeforeJob == "") {
		return undoResult{}, advise(`Give either snapshot or before_job. before_job="last" undoes the latest command that changed files, and list shows the snapshots.`)
	}
	job, err := c.trackedJob(ctx, in.Sandbox, in.BeforeJob)
	if err != nil {
		return undoResult{}, err
	}
	restored, err := c.Client.History(in.Sandbox).Restore(ctx, client.RestoreSpec{Snapshot: in.Snapshot, BeforeJob: job, Paths: in.Paths})
	if err != nil || restored.Kept == "" {
		return undoResult{Files: []changedFile{}, Next: "Those paths were like that already, so nothing was changed."}, err
	}
	// It is done, so a failure to list the files must not read as its own.
	changed, err := c.changes(ctx, in.Sandbox, client.DiffSpec{From: restored.Kept, DiffOptions: client.DiffOptions{Stat: true}})
	return undoResult{changed.Files, changed.MoreFiles || err != nil, restored.Kept, fmt.Sprintf("To undo this, call undo with snapshot=%q.", restored.Kept)}, nil
}

type mergeInput struct {
	From    string   `json:"from" jsonschema:"The sandbox that has the changes, or SANDBOX@SNAPSHOT"`
	Into    string   `json:"into" jsonschema:"The sandbox that gets them"`
	Prefer  string   `json:"prefer,omitempty" jsonschema:"The word from or into: that side wins each conflict, and in a text only the lines that clash"`
	Paths   []string `json:"paths,omitempty" jsonschema:"Only these files and directories, relative to the workspace"`
	Exclude []string `json:"exclude,omitempty" jsonschema:"Leave out what these gitignore patterns match, such as .git"`
	Base    string   `json:"base,omitempty" jsonschema:"SANDBOX@SNAPSHOT that both come from; only if a merge asks for it"`
	DryRun  bool     `json:"dry_run,omitempty" jsonschema:"Change nothing, and say what would be done"`
}

type mergedFile struct {
	Path   string `json:"path"`
	Change string `json:"change" jsonschema:"added, removed, modified, renamed, conflict, or settled for a conflict that prefer has decided"`
	Reason string `json:"reason,omitempty"`
}

type mergeResult struct {
	Merged    bool         `json:"merged" jsonschema:"Whether anything was changed"`
	Conflicts int64        `json:"conflicts,omitempty" jsonschema:"Their number"`
	Files     []mergedFile `json:"files"`
	MoreFiles bool         `json:"more_files,omitempty" jsonschema:"There are more than are listed"`
	Kept      string       `json:"kept,omitempty" jsonschema:"The snapshot of what it replaced"`
	Next      string       `json:"next" jsonschema:"What you can do now"`
}

func (r mergeResult) present() *sdk.CallToolResult {
	result := text(asJSON(r))
	result.StructuredContent, result.IsError = r, r.Conflicts > 0
	return result
}

func (r *mergeResult) list(change string, report tarutil.Report) {
	fits := min(len(report.First), maxListed-len(r.Files))
	for _, note := range report.First[:fits] {
		r.Files = append(r.Files, mergedFile{printable(note.Path), change, flagsAsArguments.Replace(note.Reason)})
	}
	r.MoreFiles = r.MoreFiles || int64(fits) < report.Count
}

func (c Caller) merge(ctx context.Context, in mergeInput) (mergeResult, error) {
	opts := client.MergeOptions{Prefer: in.Prefer, Paths: in.Paths, Exclude: in.Exclude, Base: in.Base, DryRun: in.DryRun}
	merged, err := c.Client.History(in.Into).Merge(ctx, in.From, opts)
	result := mergeResult{Merged: merged.Kept != "", Conflicts: merged.Conflicts.Count, Files: []mergedFile{}, Kept: merged.Kept}
	if errors.Is(err, client.ErrMergeConflict) {
		result.list("conflict", merged.Conflicts)
		result.Next = `Nothing was merged, because of the conflicts. See them with diff and other_sandbox. Then merge again with prefer="from" or prefer="into", ` +
			"with those files in exclude, or after you have made them the same on both sides with edit."
		return result, nil
	}
	result.list("settled", merged.Settled)
	result.list("added", merged.Added)
	result.list("modified", merged.Modified)
	result.list("renamed", merged.Renamed)
	result.list("removed", merged.Removed)
	switch {
	case result.Merged:
		result.Next = fmt.Sprintf("To undo this, call undo with sandbox=%q and snapshot=%q.", in.Into, merged.Kept)
	case len(result.Files) > 0 && in.DryRun:
		result.Next = "Call merge without dry_run to make these changes."
	default:
		result.Next = "There was nothing new to bring in."
	}
	return result, err
}

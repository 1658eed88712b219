package client_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"

	"wsfs/client"
)

// must stands in for error handling.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect() *client.Client {
	return must(client.New(os.Getenv("SNAPD_URL"), client.Options{APIKey: os.Getenv("SNAPD_API_KEY")}))
}

// Write a file into a sandbox, and run a command on it.
func Example() {
	ctx, c := context.Background(), connect()
	must(c.Create(ctx, client.Spec{Name: "box", MemoryMiB: 256}))
	defer func() { must(0, c.Remove(ctx, "box")) }()

	must(c.Files("box", "").Write(ctx, "fruit", strings.NewReader("pear\napple\n"), client.WriteFileOptions{}))
	job := must(c.Exec(ctx, "box", client.Command{Script: "sort fruit; exit 3"}, client.Streams{Stdout: os.Stdout}))
	fmt.Println("exit code", job.ExitCode)
	// Output:
	// apple
	// pear
	// exit code 3
}

// A job keeps its memory across a pause.
func ExampleClient_Pause() {
	ctx, c := context.Background(), connect()
	must(c.Create(ctx, client.Spec{Name: "task", MemoryMiB: 256}))
	defer func() { must(0, c.Remove(ctx, "task")) }()
	job := must(c.Detach(ctx, "task", client.Command{Script: "read a; read b; echo $((a * b))", Input: []byte("6\n"), Stdin: true}))

	fmt.Println(must(c.Pause(ctx, "task")).State)
	fmt.Println(must(c.Resume(ctx, "task")).State)

	must(c.Attach(ctx, "task", job.ID, client.Streams{Stdin: strings.NewReader("7\n"), Stdout: os.Stdout}))
	// Output:
	// paused
	// running
	// 42
}

// Copy a sandbox's files into a new workspace, by way of an archive.
func ExampleClient_Persist() {
	ctx, c := context.Background(), connect()
	must(c.Create(ctx, client.Spec{Name: "writer", MemoryMiB: 256}))
	defer func() { must(0, c.Remove(ctx, "writer")) }()
	must(c.Run(ctx, "writer", client.Command{Script: "echo hello > note"}))

	var archive bytes.Buffer
	summary := must(c.Persist(ctx, client.OfSandbox("writer"), &archive, client.PersistOptions{}))
	fmt.Println(summary.Files, "file")

	must(c.Hydrate(ctx, client.OfWorkspace("copy"), &archive, client.HydrateOptions{}))
	must(0, c.ReadFile(ctx, "copy", "note", os.Stdout))
	// Output:
	// 1 file
	// hello
}

func ExampleCodeOf() {
	_, err := connect().Sandbox(context.Background(), "no-such-box")
	fmt.Println(client.CodeOf(err))
	// Output: not_found
}

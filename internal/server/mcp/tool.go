package mcp

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// toolbox is a server that is being given its tools.
type toolbox struct {
	server   *sdk.Server
	confined bool
}

// traits are what a tool's annotations say of it.
type traits int

const (
	readsOnly  traits = 1 << iota // apart from waking the sandbox
	destroys                      // it may replace or remove something, even if that can be undone
	repeatable                    // the same call again changes nothing more
	reachesOut                    // it may deal with the world outside the sandboxes
)

func (t traits) annotations(title string) *sdk.ToolAnnotations {
	return &sdk.ToolAnnotations{
		Title: title, ReadOnlyHint: t&readsOnly != 0, DestructiveHint: new(t&destroys != 0),
		IdempotentHint: t&(readsOnly|repeatable) != 0, OpenWorldHint: new(t&reachesOut != 0),
	}
}

// tool describes a tool to a model that has read nothing else.
type tool struct {
	name, title string
	traits      traits
	description string
}

// named is the argument that says which sandbox a tool acts on.
type named struct {
	Sandbox string `json:"sandbox" jsonschema:"The sandbox's name"`
}

func (n *named) confine(sandbox string) { n.Sandbox = sandbox }

// confinable is the input of a tool that a confined caller has. No other tool is offered to one.
type confinable interface {
	// confine makes the call reach only this sandbox.
	confine(sandbox string)
}

// sandboxArguments are those that a confined caller's tools lack, and so refuse.
var sandboxArguments = []string{"sandbox", "other_sandbox"}

// presenter is a result that a model reads better in another form than JSON. Some hosts show the
// model only that form, and some only the JSON, so each must be complete.
type presenter interface {
	present() *sdk.CallToolResult
}

// add offers a tool, whose schemas come from the types of its input and its result.
func add[In, Out any](box toolbox, t tool, do func(Caller, context.Context, In) (Out, error)) {
	if _, ok := any(new(In)).(confinable); box.confined && !ok {
		return
	}
	input, err := jsonschema.For[In](nil)
	if err != nil {
		panic(err) // of a type in this package
	}
	if box.confined {
		namesSandbox := func(argument string) bool { return slices.Contains(sandboxArguments, argument) }
		input.Required, input.PropertyOrder = slices.DeleteFunc(input.Required, namesSandbox), slices.DeleteFunc(input.PropertyOrder, namesSandbox)
		for _, argument := range sandboxArguments {
			delete(input.Properties, argument)
		}
	}
	described := &sdk.Tool{Name: t.name, Title: t.title, Description: t.description, InputSchema: input, Annotations: t.traits.annotations(t.title)}
	sdk.AddTool(box.server, described, func(ctx context.Context, _ *sdk.CallToolRequest, in In) (*sdk.CallToolResult, Out, error) {
		caller := originOf(ctx).Caller
		if caller.confined() {
			any(&in).(confinable).confine(caller.Sandbox)
		}
		out, err := do(caller, ctx, in)
		if err != nil {
			return failure(caller.explain(err)), out, nil
		} else if p, ok := any(out).(presenter); ok {
			return p.present(), out, nil
		}
		return text(asJSON(out)), out, nil
	})
}

// text returns a result with those of the parts that are not empty, each on lines of its own.
func text(parts ...string) *sdk.CallToolResult {
	var all strings.Builder
	for _, part := range parts {
		if all.WriteString(part); part != "" && !strings.HasSuffix(part, "\n") {
			all.WriteByte('\n')
		}
	}
	return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: all.String()}}}
}

func failure(message string) *sdk.CallToolResult {
	result := text(message)
	result.IsError = true
	return result
}

func asJSON(result any) string {
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(result) // results have only plain types
	return encoded.String()
}

package e2b

import (
	"cmp"
	"net/http"
	"path"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/server/repl"
)

// interpreterUser is the one that E2B's kernels run as, whose cells install packages without sudo.
const interpreterUser = "root"

var interpreterRoutes = []route{
	{pattern: "POST /execute", action: "run-code", scope: guest, serve: runCode},
	{pattern: "POST /contexts", action: "create-context", scope: guest, trafficToken: true, serve: createContext},
	{pattern: "GET /contexts", action: "list-contexts", scope: guest, trafficToken: true, serve: listContexts},
	{pattern: "POST /contexts/{context}/restart", action: "restart-context", scope: guest, trafficToken: true, serve: restartContext},
	{pattern: "DELETE /contexts/{context}", action: "remove-context", scope: guest, trafficToken: true, serve: removeContext},
}

func (c *call) contexts() repl.Contexts {
	return c.interpreters.Contexts(c.box.Name, interpreterUser, c.contextDir())
}

// contextDir is the home for a sandbox that E2B's API made with the default user. Any other may lack a
// home, and gets its workspace.
func (c *call) contextDir() string {
	if c.box.Name == c.box.ID && c.box.User == defaultUser {
		return home
	}
	return cmp.Or(c.box.WorkspacePath, "/")
}

func languageNamed(name string) (repl.Language, error) {
	name = strings.ToLower(strings.TrimSpace(name))
	return repl.LanguageNamed(cmp.Or(map[string]string{"": "python", "js": "javascript", "ts": "typescript"}[name], name))
}

type contextInfo struct {
	ID       string `json:"id"`
	Language string `json:"language"`
	Cwd      string `json:"cwd"`
}

func contextInfoOf(c repl.Context) contextInfo { return contextInfo{c.ID, c.Language.Name, c.Dir} }

func createContext(c *call) error {
	var in struct {
		Language string `json:"language"`
		Cwd      string `json:"cwd"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	language, err := languageNamed(in.Language)
	if err != nil {
		return err
	} else if !path.IsAbs(in.Cwd) {
		in.Cwd = path.Join(c.contextDir(), in.Cwd)
	}
	created, err := c.contexts().Create(c.ctx, language, in.Cwd)
	if err != nil {
		return err
	}
	c.entry.Target = created.ID
	return c.send(http.StatusOK, contextInfoOf(created))
}

func listContexts(c *call) error {
	list, err := c.contexts().List(c.ctx)
	if err != nil {
		return err
	}
	infos := []contextInfo{}
	for _, one := range list {
		infos = append(infos, contextInfoOf(one))
	}
	return c.send(http.StatusOK, infos)
}

func restartContext(c *call) error {
	c.entry.Target = c.r.PathValue("context")
	if err := c.contexts().Restart(c.ctx, c.r.PathValue("context")); err != nil {
		return err
	}
	return c.send(http.StatusOK, nil)
}

func removeContext(c *call) error {
	c.entry.Target = c.r.PathValue("context")
	if err := c.contexts().Remove(c.ctx, c.r.PathValue("context")); err != nil {
		return err
	}
	return c.send(http.StatusOK, nil)
}

func runCode(c *call) error {
	var in struct {
		Code      string            `json:"code"`
		ContextID string            `json:"context_id"`
		Language  string            `json:"language"`
		EnvVars   map[string]string `json:"env_vars"`
	}
	if err := c.decode(&in); err != nil {
		return err
	} else if in.ContextID != "" && in.Language != "" {
		return errcode.Errorf(errcode.Invalid, "give context_id or language, but not both")
	}
	language, err := languageNamed(in.Language)
	if err != nil {
		return err
	}
	id := cmp.Or(in.ContextID, repl.DefaultContext(language))
	c.entry.Target = id
	return c.streamCell(func(emit func(repl.Event)) error {
		return c.contexts().Execute(c.ctx, id, repl.Cell{Code: in.Code, Env: in.EnvVars}, emit)
	})
}

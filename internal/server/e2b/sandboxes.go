package e2b

import (
	"cmp"
	"net"
	"net/http"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

const (
	defaultTimeout = 5 * time.Minute

	// clientID is a field that the SDKs demand, and do not use.
	clientID = "snapd"

	// noDomain stands in for ports.domain. Given none, the SDKs would send their tokens to E2B's.
	noDomain = "no-ports-domain.invalid"
)

var sandboxRoutes = []route{
	{pattern: "POST /sandboxes", action: "create-sandbox", serve: createSandbox},
	{pattern: "POST /v2/sandboxes", action: "create-sandbox", serve: createSandbox},
	{pattern: "GET /sandboxes/{id}", action: "get-sandbox", scope: preferHolder, serve: getSandbox},
	{pattern: "DELETE /sandboxes/{id}", action: "kill-sandbox", scope: atHolder, serve: killSandbox},
}

type newSandbox struct {
	TemplateID string            `json:"templateID"`
	Timeout    *int32            `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   int               `json:"memoryMB"`

	AutoPause  bool `json:"autoPause"`
	AutoResume struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`

	AllowInternet *bool `json:"allow_internet_access"`
	// Secure asks for an access token, which every sandbox has.
	Secure bool `json:"secure"`
}

func createSandbox(c *call) error {
	var in newSandbox
	if err := c.decode(&in); err != nil {
		return err
	} else if in.TemplateID == "" {
		return errcode.Errorf(errcode.Invalid, "templateID is missing")
	} else if c.r.Header.Get("Idempotency-Key") != "" {
		return errcode.Errorf(errcode.Invalid, "snapd does not support the header Idempotency-Key")
	}
	c.entry.Labels = in.Metadata
	spec := model.Spec{NameByID: true, Labels: in.Metadata, Env: in.EnvVars, CPUs: in.CPUCount, MemoryMiB: in.MemoryMB, Egress: []string{}}
	var err error
	if spec.TTL, err = c.timeout(in.Timeout); err != nil {
		return err
	}
	spec.AutoResume = model.ResumeNever
	if in.AutoResume.Enabled {
		spec.AutoResume = model.ResumeAlways
	}
	if in.AutoPause {
		spec.OnTTL = model.TTLPause
	}
	// Most releases of the SDKs send true when their user has said nothing.
	if in.AllowInternet == nil || *in.AllowInternet {
		spec.Egress = c.manager.Policy().Internet()
	}
	if err := c.useTemplate(&spec, in.TemplateID); err != nil {
		return err
	}
	box, err := c.manager.Create(c.ctx, spec)
	if err != nil {
		return err
	}
	c.entry.Sandbox, c.entry.Target = box.Name, in.TemplateID // only now, since a name that is refused may hold a password
	connection, err := c.connectionTo(box)
	if err != nil {
		return err
	}
	return c.send(http.StatusCreated, connection)
}

// timeout returns the time to live for a number of seconds. The default gives way to the policy's cap.
func (c *call) timeout(seconds *int32) (time.Duration, error) {
	if seconds == nil {
		return min(defaultTimeout, cmp.Or(c.manager.Policy().Caps.Lifetime, defaultTimeout)), nil
	} else if *seconds < 1 {
		return 0, errcode.Errorf(errcode.Invalid, "timeout is at least 1 second")
	}
	return time.Duration(*seconds) * time.Second, nil
}

// identity is what every description of a sandbox has.
type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
}

func identityOf(box model.Sandbox) identity {
	return identity{SandboxID: box.ID, TemplateID: templateOf(box), Alias: templateOf(box), ClientID: clientID, EnvdVersion: envdVersion}
}

// connection is what an SDK needs to reach a sandbox.
type connection struct {
	identity
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

func (c *call) connectionTo(box model.Sandbox) (to connection, err error) {
	to = connection{identity: identityOf(box), Domain: c.domain()}
	if to.AccessToken, err = c.token(box.ID, forAccess); err == nil {
		to.TrafficToken, err = c.token(box.ID, forTraffic)
	}
	return to, err
}

// domain is what the SDKs put after PORT-ID.
func (c *call) domain() string {
	d := c.manager.Policy().PortDomain()
	if d.Name == "" || d.Port == d.DefaultPort() {
		return cmp.Or(d.Name, noDomain)
	}
	return net.JoinHostPort(d.Name, strconv.Itoa(d.Port))
}

type sandboxInfo struct {
	identity
	State      string            `json:"state"`
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   int               `json:"memoryMB"`
	DiskSizeMB int64             `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	Lifecycle  lifecycle         `json:"lifecycle"`

	PausedRetention *int64     `json:"pausedRetentionSeconds"`
	ExpiresAt       *time.Time `json:"expiresAt"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

// never is the end of a sandbox that has no time to live.
var never = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// infoOf describes a sandbox. E2B has only two states, so one that is stopped or lost counts as paused.
func infoOf(box model.Sandbox) sandboxInfo {
	info := sandboxInfo{
		identity: identityOf(box), State: "paused", StartedAt: box.Created, EndAt: box.Changed,
		CPUCount: box.CPUs, MemoryMB: box.MemoryMiB, DiskSizeMB: box.DiskBytes >> 20, Metadata: box.Labels,
		Lifecycle: lifecycle{AutoResume: box.AutoResume != model.ResumeNever, OnTimeout: "kill"},
	}
	if box.OnTTL == model.TTLPause || box.OnTTL == model.TTLStop {
		info.Lifecycle.OnTimeout = "pause"
	}
	if box.State == model.Running || box.State == model.Starting || box.State == model.Resuming || box.Moving {
		info.State, info.EndAt = "running", never
		if box.TTL > 0 {
			info.EndAt = time.Now().UTC().Add(box.TTLLeft)
		}
	}
	if box.ExpirePaused > 0 {
		info.PausedRetention = new(int64(box.ExpirePaused / time.Second))
		if info.State == "paused" {
			info.ExpiresAt = new(box.Changed.Add(box.ExpirePaused))
		}
	}
	return info
}

func getSandbox(c *call) error {
	if c.box.State == model.Removing {
		return errcode.Errorf(errcode.NotFound, "sandbox %s is being removed", c.box.Name)
	}
	// Older releases of the SDKs take the token from here.
	token, err := c.token(c.box.ID, forAccess)
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, struct {
		sandboxInfo
		Domain      string `json:"domain"`
		AccessToken string `json:"envdAccessToken"`
	}{infoOf(c.box), c.domain(), token})
}

func killSandbox(c *call) error {
	if _, err := c.manager.Delete(c.ctx, c.box.Name, model.DeleteOptions{ID: c.box.ID}); err != nil {
		return err
	}
	return c.sendNothing()
}

package e2b

import (
	"cmp"
	"net/http"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// defaultTimeout is also the least that a sandbox gets when traffic wakes it after its time-out.
const defaultTimeout = 5 * time.Minute

var lifecycleRoutes = []route{
	{pattern: "POST /sandboxes/{id}/connect", action: "connect-sandbox", scope: atHolder, serve: connectSandbox},
	{pattern: "POST /v2/sandboxes/{id}/connect", action: "connect-sandbox", scope: atHolder, serve: connectSandbox},
	{pattern: "POST /sandboxes/{id}/pause", action: "pause-sandbox", scope: atHolder, serve: pauseSandbox},
	{pattern: "POST /sandboxes/{id}/timeout", action: "set-timeout", scope: atHolder, serve: setTimeout},
	{pattern: "PUT /sandboxes/{id}/paused-retention", action: "set-paused-retention", scope: atHolder, serve: setRetention},
}

// newLifetime is a part of newSandbox.
type newLifetime struct {
	Timeout         *int32 `json:"timeout"`
	AutoPause       bool   `json:"autoPause"`
	AutoPauseMemory *bool  `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	retention
}

// isOff reports whether a choice that is on by default was turned off.
func isOff(choice *bool) bool { return choice != nil && !*choice }

func (c *call) lifetimeOf(in newLifetime) (l model.Lifetime, err error) {
	l = model.Lifetime{AutoResume: model.ResumeNever, ExpireStopped: true}
	if in.AutoResume.Enabled {
		l.AutoResume, l.RenewedTTL = model.ResumeAlways, c.withinCap(defaultTimeout)
	}
	switch {
	case !in.AutoPause:
	case !isOff(in.AutoPauseMemory):
		l.OnTTL = model.TTLPause
	case in.AutoResume.Enabled:
		return l, errcode.Errorf(errcode.Invalid, "autoResume needs the memory, so autoPauseMemory cannot be false")
	default:
		l.OnTTL = model.TTLStop
	}
	if l.ExpirePaused, err = in.duration(); err == nil {
		l.TTL, err = c.timeout(in.Timeout, defaultTimeout)
	}
	return l, err
}

// timeout returns the time to live for a number of seconds. Zero gives the shortest that there is.
func (c *call) timeout(seconds *int32, usual time.Duration) (time.Duration, error) {
	if seconds == nil {
		return c.withinCap(usual), nil
	} else if *seconds < 0 {
		return 0, errcode.Errorf(errcode.Invalid, "timeout cannot be negative")
	}
	return time.Duration(max(1, *seconds)) * time.Second, nil
}

func (c *call) withinCap(ttl time.Duration) time.Duration {
	return min(ttl, cmp.Or(c.manager.Policy().Caps.Lifetime, ttl))
}

type retention struct {
	Seconds *int64 `json:"pausedRetentionSeconds"`
}

func (r retention) duration() (time.Duration, error) {
	const tenYears = 10 * 365 * 24 * 3600
	if r.Seconds == nil {
		return 0, nil
	} else if *r.Seconds < 1 || *r.Seconds > tenYears {
		return 0, errcode.Errorf(errcode.Invalid, "pausedRetentionSeconds is between a second and ten years, or null for no limit")
	}
	return time.Duration(*r.Seconds) * time.Second, nil
}

// update changes the sandbox of the call, and c.box with it.
func (c *call) update(u model.Update) error {
	u.ID = c.box.ID
	box, err := c.manager.Update(c.ctx, c.box.Name, u)
	if err == nil {
		c.box = box
	}
	return err
}

func setRetention(c *call) error {
	var in retention
	if err := c.decode(&in); err != nil {
		return err
	}
	after, err := in.duration()
	if err != nil {
		return err
	} else if err := c.update(model.Update{ExpirePaused: &after}); err != nil {
		return err
	}
	return c.sendNoContent()
}

func setTimeout(c *call) error {
	var in struct {
		Timeout *int32 `json:"timeout"`
	}
	if err := c.decode(&in); err != nil {
		return err
	} else if in.Timeout == nil {
		return errcode.Errorf(errcode.Invalid, "timeout is missing")
	} else if !runs(c.box) {
		return errcode.Errorf(errcode.NotFound, "sandbox %s is %s; connect to it with a timeout", c.box.Name, c.box.State)
	}
	ttl, err := c.timeout(in.Timeout, 0)
	if err != nil {
		return err
	} else if err := c.update(model.Update{TTL: &ttl}); err != nil {
		return err
	}
	return c.sendNoContent()
}

func connectSandbox(c *call) error {
	var in struct {
		Timeout  *int32 `json:"timeout"`
		Memory   *bool  `json:"memory"`
		CPUCount int    `json:"cpuCount"`
		MemoryMB int    `json:"memoryMB"`
	}
	if err := c.decode(&in); err != nil {
		return err
	} else if c.box.State == model.Removing {
		return errcode.Errorf(errcode.NotFound, "sandbox %s is being removed", c.box.Name)
	}
	ttl, err := c.timeout(in.Timeout, defaultTimeout)
	if err != nil {
		return err
	}
	// One that was made in another way must not be removed sooner than its maker meant.
	madeHere := c.box.Name == c.box.ID
	status, u := http.StatusOK, model.Update{TTL: &ttl, ExtendOnly: runs(c.box) || c.box.TTL == 0 || !madeHere}
	bringUp := c.manager.Resume
	if !runs(c.box) {
		status, u.CPUs, u.MemoryMiB = http.StatusCreated, in.CPUCount, in.MemoryMB
		resized := cmp.Or(in.CPUCount, c.box.CPUs) != c.box.CPUs || cmp.Or(in.MemoryMB, c.box.MemoryMiB) != c.box.MemoryMiB
		if isOff(in.Memory) {
			bringUp = c.manager.ResumeCold
		} else if resized && c.box.State == model.Paused {
			return errcode.Errorf(errcode.Invalid, "the memory of a paused sandbox fits only its own cpuCount and memoryMB; reboot it to change them")
		}
	}
	err = c.update(u)
	if errcode.Of(err) == errcode.Forbidden && (in.Timeout == nil || ttl == defaultTimeout) {
		// The SDKs ask for that when their user has said nothing, so it gives way to the policy's cap.
		u.TTL, u.ExtendOnly = nil, false
		err = c.update(u)
	}
	if c.box.State == model.Stopped || c.box.State == model.Lost {
		bringUp = c.manager.Start
	}
	if err == nil && c.box.State != model.Running {
		_, err = bringUp(c.ctx, c.box.Name)
	}
	if err != nil {
		return err
	}
	return c.sendConnection(status)
}

func pauseSandbox(c *call) error {
	var in struct {
		Memory *bool `json:"memory"`
		// RequireHealthyGuest is always so: a guest that does not answer cannot be paused.
		RequireHealthyGuest bool `json:"requireHealthyGuest"`
	}
	if err := c.decode(&in); err != nil {
		return err
	} else if c.box.State == model.Removing {
		return errcode.Errorf(errcode.NotFound, "sandbox %s is being removed", c.box.Name)
	} else if !runs(c.box) {
		return withStatus(http.StatusConflict, errcode.Errorf(errcode.WrongState, "sandbox %s is %s already", c.box.Name, c.box.State))
	}
	pause := c.manager.Pause
	if isOff(in.Memory) {
		pause = c.manager.Stop
	}
	if _, err := pause(c.ctx, c.box.Name); err != nil {
		if code := errcode.Of(err); code == errcode.Busy || code == errcode.WrongState { // the SDKs take their 409 to mean that it is paused
			return withStatus(http.StatusServiceUnavailable, err)
		}
		return err
	}
	return c.sendNoContent()
}

package e2b

import (
	"cmp"
	"math"
	"net/http"
	"strconv"
	"time"

	"wsfs/internal/base/errcode"
)

var metricRoutes = []route{{pattern: "GET /sandboxes/{id}/metrics", action: "get-metrics", scope: atHolder, serve: getMetrics}}

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"` // of all its CPUs
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`
}

func getMetrics(c *call) error {
	query, err := c.queryWith("start", "end")
	if err != nil {
		return err
	}
	start, startErr := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.FormatInt(math.MaxInt64, 10)), 10, 64)
	if startErr != nil || endErr != nil {
		return errcode.Errorf(errcode.Invalid, "start and end are whole seconds since 1970")
	}
	history, err := c.manager.StatsHistory(c.ctx, c.box.Name)
	if err != nil {
		return err
	}
	found := []metric{}
	for _, s := range history {
		if at := s.Time.Unix(); start <= at && at <= end {
			found = append(found, metric{
				Timestamp: s.Time, TimestampUnix: at, CPUCount: s.CPUs, CPUUsedPct: s.CPUPercent / float64(s.CPUs),
				MemUsed: s.MemoryBytes, MemTotal: s.MemoryLimitBytes, MemCache: s.CacheBytes, DiskUsed: s.DiskBytes, DiskTotal: s.DiskLimitBytes,
			})
		}
	}
	return c.send(http.StatusOK, found)
}

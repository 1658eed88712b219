package testenv

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Samples is one scrape. A histogram shows as NAME_count, NAME_sum and NAME_bucket.
type Samples model.Vector

// Scrape reads a /metrics URL with Prometheus's own parser.
func Scrape(ctx context.Context, url string) (Samples, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET %s: %s", url, reply.Status)
	}
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(reply.Body)
	if err != nil {
		return nil, err
	}
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	return Samples(samples), err
}

// Sum adds up the series of a name that have the labels, given as names and
// values in turn. It panics if there is none, since that is not a zero.
func (s Samples) Sum(name string, labels ...string) (sum float64) {
	found := false
	for _, sample := range s {
		matches := string(sample.Metric[model.MetricNameLabel]) == name
		for pair := range slices.Chunk(labels, 2) {
			matches = matches && string(sample.Metric[model.LabelName(pair[0])]) == pair[1]
		}
		if matches {
			sum, found = sum+float64(sample.Value), true
		}
	}
	if !found {
		panic(fmt.Sprintf("no series %s%q", name, labels))
	}
	return sum
}

// MetricsURL returns where a process last said in its log that it serves
// metrics, or "".
func MetricsURL(log string) string {
	urls := regexp.MustCompile(`http://127\.0\.0\.1:\d+/metrics`).FindAllString(log, -1)
	if len(urls) == 0 {
		return ""
	}
	return urls[len(urls)-1]
}

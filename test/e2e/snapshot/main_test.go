package snapshot_test

import (
	"testing"

	"wsfs/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

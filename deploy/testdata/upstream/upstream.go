// Package upstream pins the API of volume snapshots, whose definitions the tests install.
package upstream

import _ "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"

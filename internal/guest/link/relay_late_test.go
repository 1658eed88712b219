package link

import (
	"encoding/binary"
	"testing"

	"wsfs/internal/base/fusemsg"
)

func TestALateReplyIsKeptAfterItsRequestIsOverwritten(t *testing.T) {
	var reply func([]byte)
	relay := NewRelay(func(_ []byte, later func([]byte)) { reply = later }, nil)
	const headerSize, opcodeAt = 40, 4
	request := make([]byte, headerSize)
	binary.NativeEndian.PutUint32(request, headerSize)
	binary.NativeEndian.PutUint32(request[opcodeAt:], uint32(fusemsg.Write))
	if !relay.receive(nil, 0, request) {
		t.Fatal("the request was refused")
	}
	binary.NativeEndian.PutUint32(request[opcodeAt:], uint32(fusemsg.Read)) // the buffer has the next request
	reply([]byte("written"))
	if answers := relay.Answers(); len(answers) != 1 {
		t.Errorf("the relay has kept the answers %v, and would run the write again", answers)
	}
}

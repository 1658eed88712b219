// Command fetch runs inside a VM. It gets each URL with $TOKEN as a bearer token, and prints the
// status, who issued the server's certificate, and the body.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
)

func main() {
	for _, url := range os.Args[1:] {
		request, err := http.NewRequest(http.MethodGet, url, nil)
		if err != nil {
			log.Fatal(err)
		}
		request.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
		reply, err := http.DefaultClient.Do(request)
		if err != nil {
			log.Fatal(err)
		}
		body, err := io.ReadAll(reply.Body)
		if err != nil {
			log.Fatal(err)
		}
		var issuer []string
		if reply.TLS != nil {
			issuer = reply.TLS.PeerCertificates[0].Issuer.Organization
		}
		fmt.Println(reply.StatusCode, issuer, string(body))
	}
}

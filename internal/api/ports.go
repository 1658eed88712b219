package api

func (s *server) portRoutes() {}

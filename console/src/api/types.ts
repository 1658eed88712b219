// The members of the API's replies that the console reads. /openapi.json describes them.

export type State = "starting" | "running" | "paused" | "resuming" | "stopped" | "lost" | "removing" | "unreadable";

export interface Session {
  name: string;
  namespace: string;
}

interface Hardware {
  memory_mib: number;
  cpus: number;
  disk_bytes: number;
}

export interface Sandbox extends Hardware {
  name: string;
  id: string;
  state: State;
  reason?: string;
  host?: string;
  image: string;
  workspace?: string;
  workspace_path: string;
  read_only?: boolean;
  mounts?: { source: string; path: string; read_only?: boolean }[];
  user?: string;
  egress?: string[];
  secrets?: string[];
  env_names?: string[];
  labels?: Record<string, string>;
  problems?: string[];
  notices?: string[];
  platform?: { driver: string; version: string; accelerator: string };
  track_jobs?: boolean;
  from?: string;
  forked_from?: string;
  created: string;
  changed: string;
  ttl_left_seconds?: number;
  on_ttl?: string;
  idle_pause_seconds?: number;
  expire_paused_seconds?: number;
  pending?: Partial<Hardware>;
}

export interface Stats {
  state: State;
  cpu_percent: number;
  cpus: number;
  memory_bytes: number;
  memory_limit_bytes: number;
  disk_bytes: number;
  disk_limit_bytes: number;
  workspace_bytes: number;
  tasks: number;
}

export interface Job {
  id: string;
  command: string;
  started: string;
  done: boolean;
  exit_code: number;
  timed_out: boolean;
  out_of_memory: boolean;
  interrupted?: boolean;
  service: boolean;
  terminal: boolean;
  stdout_bytes: number;
  stderr_bytes: number;
  changed?: boolean;
  overlapped?: boolean;
  not_recorded?: string;
}

/** A line of a job's stream, or a text message of its terminal. */
export interface JobEvent {
  job?: Job;
  stream?: "stdout" | "stderr";
  offset?: number;
  data?: string;
  error?: Problem;
}

export interface SandboxEvent {
  cursor: string;
  time: string;
  type: string;
  sandbox?: string;
  sandbox_id?: string;
  state?: State | "removed";
  actor?: string;
  action?: string;
  target?: string;
  reason?: string;
  skipped?: number;
  allow_egress?: string;
  allow_setting?: string;
}

export interface Port {
  guest_port: number;
  url: string;
  public: boolean;
}

export interface Checkpoint {
  name: string;
  kind: string;
  cold?: boolean;
  created: string;
  image: string;
  problem?: string;
  env_names?: string[];
  secrets?: string[];
}

export interface Workspace {
  name: string;
  bytes: number;
  inodes: number;
  created: string;
  last_commit?: string;
  held_by?: string;
  origin?: string;
}

export interface Snapshot {
  name: string;
  kind: string;
  created: string;
}

export interface Entry {
  name: string;
  name_base64?: string;
  type: string;
  mode: number;
  size: number;
  modified: string;
  target?: string;
}

export interface Change {
  path: string;
  path_base64?: string;
  from?: string;
  from_base64?: string;
  kind: "added" | "removed" | "modified" | "renamed";
  type: string;
  additions?: number;
  deletions?: number;
  omitted?: string;
  patch?: string;
}

export interface Report {
  count: number;
  first?: { path: string; path_base64?: string; reason: string }[];
}

export type Merged = Record<"added" | "modified" | "renamed" | "removed" | "conflicts" | "settled", Report> & {
  kept?: string;
};

export interface Hydrated {
  members: number;
  bytes: number;
  kept?: string;
  left_out?: Report;
  changed?: Report;
}

export interface StoreUsage {
  total_bytes: number;
  collectable_bytes: number;
  categories: { name: string; bytes: number }[];
  owners: { kind: string; name: string; bytes: number; exclusive_bytes: number; shared_bytes: number }[];
  notes?: string[];
}

export interface Problem {
  code: string;
  message: string;
  member?: string;
  reason?: string;
}

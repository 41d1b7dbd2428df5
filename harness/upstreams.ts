/** Healthy upstreams that answer every request with 201, and can be restarted gracefully on their port. */
import { execFileSync, spawnSync } from 'node:child_process'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { freePort, Process, scratchFolder, until } from './processes.js'
import { program } from './programs.js'

export interface Restartable {
  readonly port: number
  /** Stops it as its manual says, and starts it again. */
  restart(): Promise<void>
  stop(): Promise<void>
}

const NODE_SERVER = `
const server = require('node:http').createServer((req, res) =>
  req.resume().on('end', () => res.writeHead(201, server.listening ? {} : { connection: 'close' }).end('{}')))
server.listen(process.argv[1], '127.0.0.1')
process.on('SIGTERM', () => server.close())`

export async function startNodeUpstream(): Promise<Restartable> {
  const port = await freePort()
  return restartable(port, 'SIGTERM', () => new Process(process.execPath, ['-e', NODE_SERVER, `${port}`]))
}

const GO_SERVER = `package main

import ("context"; "io"; "net/http"; "os"; "os/signal"; "syscall")

func main() {
  server := &http.Server{Addr: "127.0.0.1:" + os.Args[1], Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
    io.Copy(io.Discard, r.Body)
    w.WriteHeader(201)
    w.Write([]byte("{}"))
  })}
  stop := make(chan os.Signal, 1)
  signal.Notify(stop, syscall.SIGTERM)
  go server.ListenAndServe()
  <-stop
  server.Shutdown(context.Background())
}`

/** Compiles the server with the program `go`, and returns what starts one. */
export function goUpstreams(go: string): () => Promise<Restartable> {
  const cwd = scratchFolder()
  // Go keeps its settings and its cache in that folder, and fetches nothing.
  const own = { HOME: cwd, XDG_CONFIG_HOME: cwd, GOCACHE: join(cwd, 'cache') }
  const env = { ...process.env, ...own, GOPROXY: 'off', GOTOOLCHAIN: 'local', CGO_ENABLED: '0' }
  writeFileSync(join(cwd, 'server.go'), GO_SERVER)
  // Before 1.23, Go has no telemetry and no such command.
  spawnSync(go, ['telemetry', 'off'], { cwd, env })
  execFileSync(go, ['build', 'server.go'], { cwd, env })
  return async () => {
    const port = await freePort()
    return restartable(port, 'SIGTERM', () => new Process(join(cwd, 'server'), [`${port}`]))
  }
}

const ASGI_APP = `
async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 201, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"{}"})
`

export async function startUvicorn(uvicorn: string): Promise<Restartable> {
  const [cwd, port] = [scratchFolder(), await freePort()]
  writeFileSync(join(cwd, 'api.py'), ASGI_APP)
  const args = ['api:app', '--host', '127.0.0.1', '--port', `${port}`, '--lifespan', 'off', '--no-access-log']
  return restartable(port, 'SIGTERM', () => new Process(uvicorn, args, { cwd }))
}

/** `reload` replaces the workers and keeps listening. `quit` ends the whole server. */
export async function startNginx(how: 'reload' | 'quit'): Promise<Restartable> {
  const port = await freePort()
  const launch = nginxLauncher(`server { listen 127.0.0.1:${port}; return 201 '{}'; }`)
  if (how === 'quit') return restartable(port, 'SIGQUIT', launch)
  const master = await answering(port, launch())
  return { port, restart: () => reload(master), stop: () => master.kill() }
}

/** Two servers behind nginx. A restart takes one of them out of nginx first, and they take turns. */
export async function behindBalancer(start: () => Promise<Restartable>): Promise<Restartable> {
  const [port, servers] = [await freePort(), await Promise.all([start(), start()])]
  const list = join(scratchFolder(), 'servers.conf')
  const leaveOut = (drained?: Restartable): void =>
    writeFileSync(list, servers.map((one) => `server 127.0.0.1:${one.port}${one === drained ? ' down' : ''};`).join(''))
  leaveOut()
  const location = 'location / { proxy_pass http://api; proxy_next_upstream off; }'
  const http = `upstream api { include ${list}; } server { listen 127.0.0.1:${port}; ${location} }`
  const master = await startNginxWith(http, port)
  return {
    port,
    async restart() {
      const [drained] = servers.reverse()
      leaveOut(drained)
      await reload(master)
      await drained?.restart()
    },
    stop: async () => void (await Promise.all([master.kill(), ...servers.map((one) => one.stop())])),
  }
}

/** Resolves once both old workers have finished their requests. */
async function reload(master: Process): Promise<void> {
  master.output = ''
  master.child.kill('SIGHUP')
  await master.printed(/exited with code[\s\S]*exited with code/)
}

/** `http` is the content of nginx's block of that name, and must listen on `port`. */
export function startNginxWith(http: string, port: number): Promise<Process> {
  return answering(port, nginxLauncher(http)())
}

function nginxLauncher(http: string): () => Process {
  const folder = scratchFolder()
  const paths = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map((name) => `${name}_temp_path ${name};`)
  writeFileSync(
    join(folder, 'nginx.conf'),
    `daemon off; pid nginx.pid; error_log stderr notice; worker_processes 2; events {}
    http { access_log off; ${paths.join(' ')} ${http} }`,
  )
  return () => new Process(program('nginx'), ['-p', folder, '-c', 'nginx.conf', '-e', 'stderr'])
}

async function restartable(port: number, signal: NodeJS.Signals, launch: () => Process): Promise<Restartable> {
  let running = await answering(port, launch())
  return {
    port,
    async restart() {
      running.child.kill(signal)
      // uvicorn can miss a kept connection as it stops, and then serves it for good. A supervisor would end it too.
      const giveUp = setTimeout(() => running.child.kill('SIGKILL'), 10_000)
      await running.exited
      clearTimeout(giveUp)
      running = await answering(port, launch())
    },
    stop: () => running.kill(),
  }
}

async function answering(port: number, started: Process): Promise<Process> {
  await until('the upstream answers', async () => (await fetch(`http://127.0.0.1:${port}`)).arrayBuffer())
  return started
}

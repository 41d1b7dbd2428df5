import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { createServer, request } from 'node:http'
import { buffer } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import { CLI, Process, scratchFolder } from '../../harness/processes.js'
import { initStore } from '../../harness/stores.js'

export const silent = { info() {}, warn() {}, error() {} }

/** A promise that the test opens, to put a race in order. */
export function latch() {
  let open
  const opened = new Promise((resolve) => (open = resolve))
  return Object.assign(opened, { open })
}

export async function listenOn(server) {
  await once(server.listen(0, '127.0.0.1'), 'listening')
  return `http://127.0.0.1:${server.address().port}`
}

export const isHealthCheck = (req) => req.headers['user-agent'] === 'unavez-health-check'

/** A server for the length of one test. A gateway's health checks go to `onHealthCheck`. */
export function serve(handler, onHealthCheck = (_req, res) => res.end()) {
  const server = createServer((req, res) => (isHealthCheck(req) ? onHealthCheck : handler)(req, res))
  onTestFinished(() => void server.close().closeAllConnections())
  return listenOn(server).then((url) => ({ url, server }))
}

/** One request on its own connection, with the bytes as they came. `hangUp` cuts it. */
export function post(url, key, body = '{"amount":100}', headers = {}, options = {}) {
  const all = { 'content-type': 'application/json', 'idempotency-key': key, ...headers }
  const sent = request(url, {
    method: 'POST',
    agent: false,
    ...options,
    headers: Object.fromEntries(Object.entries(all).filter(([, value]) => value !== undefined)),
  })
  sent.on('error', () => {}).end(body)
  const answer = once(sent, 'response').then(async ([response]) => {
    const bytes = await buffer(response)
    const text = bytes.toString()
    const json = /^[{[]/.test(text) && text.length < 1e6 ? JSON.parse(text) : undefined
    const replayed = response.headers['idempotent-replayed'] === 'true'
    return {
      status: response.statusCode,
      headers: response.headers,
      bytes,
      text,
      json,
      replayed,
      code: json?.code ?? json?.error?.code,
    }
  })
  return Object.assign(answer, {
    hangUp() {
      answer.catch(() => {})
      sent.destroy()
    },
  })
}

/** An API that pays on every request. `hold(key)` keeps that key's answer back until its `release` opens. */
export async function startUpstream(answer?) {
  const calls = []
  const holds = new Map()
  const { url, server } = await serve(async (req, res) => {
    const call = {
      method: req.method,
      url: req.url,
      headers: req.headers,
      body: await buffer(req),
      key: req.headers['idempotency-key'] ?? req.headers['x-idempotency-key'],
    }
    calls.push(call)
    const held = holds.get(call.key)
    held?.arrived.open()
    await held?.release
    if (answer) answer(req, res, call)
    else res.writeHead(201, { 'content-type': 'application/json' }).end(JSON.stringify({ id: randomUUID() }))
  })
  return {
    url,
    server,
    calls,
    runs: (key) => calls.filter((call) => call.key === key).length,
    hold: (key) => holds.set(key, { arrived: latch(), release: latch() }).get(key),
  }
}

/** The real command, in its own process, for the length of one test. */
export async function startGateway(upstream, flags = [], env = {}) {
  const defaults = { UNAVEZ_UPSTREAM: upstream, UNAVEZ_TENANT: 'fixed:shop', UNAVEZ_PORT: '0' }
  const folder = scratchFolder()
  await initStore(`sqlite:${folder}/unavez.db`)
  const child = new Process(process.execPath, [CLI, 'gateway', ...flags], {
    cwd: folder,
    env: { ...defaults, TMPDIR: folder, ...env },
  })
  onTestFinished(() => child.kill())
  const url = await child.printed(/listening on (http:[^"]+)/)
  return {
    url,
    process: child,
    folder,
    store: `sqlite:${folder}/unavez.db`,
    admin: /"admin":"([^"]+)/.exec(child.output)?.[1],
  }
}

export function run(command, args, options = {}) {
  return new Promise((resolve) => {
    execFile(
      command,
      args,
      { maxBuffer: 1e8, ...options, env: { ...process.env, ...options.env } },
      (error, stdout, stderr) => resolve({ code: error ? (error.code ?? error.signal) : 0, stdout, stderr }),
    )
  })
}

export const unavez = (args, options?) => run(process.execPath, [CLI, ...args], options)

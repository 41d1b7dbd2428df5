// The load generator, in a process of its own. It speaks HTTP on bare sockets, to leave the cores to the servers.
import { randomInt, randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { connect, type Socket } from 'node:net'
import { orderFor } from './payment.js'
import { IN_FLIGHT, type Sample, sample } from './rounds.js'

/** A request's body, with its key between `before` and `after`. */
export interface Body {
  readonly type: string
  readonly before: string
  readonly after: string
}

export interface Job {
  readonly port: number
  readonly path: string
  /** `remember` keeps the keys and their answers for `replay`, which checks that each comes back the same. */
  readonly keys: 'new' | 'remember' | 'replay' | 'none'
  readonly callers?: number
  readonly ms?: number
  readonly count?: number
  /** In place of the usual order. */
  readonly body?: Body
  readonly headers?: Record<string, string>
  /** A shorter answer is wrong. */
  readonly leastBytes?: number
}

const remembered = new Map<string, { key: string; body: string }[]>()

function exchanger(socket: Socket): (request: string) => Promise<string> {
  let [received, answer] = ['', (_response: string): void => {}]
  socket.on('data', (chunk: Buffer) => {
    received += chunk.toString('latin1')
    const bodyAt = received.indexOf('\r\n\r\n') + 4
    const length = /content-length: (\d+)/i.exec(received)?.[1]
    if (
      bodyAt < 4 ||
      (length === undefined ? !received.endsWith('\r\n0\r\n\r\n') : received.length < bodyAt + Number(length))
    )
      return
    answer(received)
    received = ''
  })
  return (request) =>
    new Promise((resolve) => {
      answer = resolve
      socket.write(request, 'latin1')
    })
}

async function run(job: Job): Promise<Sample> {
  const { port, path, keys, callers = IN_FLIGHT, body: given, leastBytes = 0 } = job
  const headers = Object.entries({ host: 'bench', 'content-type': given?.type ?? 'application/json', ...job.headers })
  const start = `POST ${path} HTTP/1.1\r\n${headers.map(([name, value]) => `${name}: ${value}\r\n`).join('')}`
  const [before, after] = [given?.before, given?.after].map((text = '') => Buffer.from(text).toString('latin1'))
  const sockets = Array.from({ length: callers }, () => connect({ port, host: '127.0.0.1', noDelay: true }))
  await Promise.all(sockets.map((socket) => once(socket, 'connect')))
  const lanes = sockets.map(exchanger)
  const kind = `${port} ${start}${after}`
  const known = remembered.get(kind) ?? []
  remembered.set(kind, known)
  const result = await sample(callers, job, async (lane) => {
    const earlier = keys === 'replay' ? known[randomInt(known.length)] : undefined
    const key = earlier?.key ?? randomUUID()
    const order = given ? `${before}${key}${after}` : orderFor(key)
    const head = `${start}content-length: ${order.length}\r\n`
    const response =
      (await lanes[lane]?.(`${head}${keys === 'none' ? '' : `idempotency-key: ${key}\r\n`}\r\n${order}`)) ?? ''
    const body = response.slice(response.indexOf('{"id"'), response.lastIndexOf('}') + 1)
    const isRight = response.startsWith('HTTP/1.1 201') && body.includes(key) && body.length >= leastBytes
    if (!isRight || (earlier && earlier.body !== body))
      throw new Error(`A wrong response to ${path}:\n${response.slice(0, 2000)}`)
    if (keys === 'remember') known.push({ key, body })
  })
  for (const socket of sockets) socket.destroy()
  return result
}

process.on('message', async (job: Job) => process.send?.(await run(job)))

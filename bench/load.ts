// The load generator, in a process of its own. It speaks HTTP on bare sockets, to leave the cores to the servers.
import { randomInt, randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { connect, type Socket } from 'node:net'
import { orderFor } from './payment.js'
import { IN_FLIGHT, type Sample, sample } from './rounds.js'

export interface Job {
  readonly port: number
  readonly path: string
  /** `remember` keeps the keys and their answers for `replay`, which checks that each comes back the same. */
  readonly keys: 'new' | 'remember' | 'replay' | 'none'
  readonly callers?: number
  readonly ms?: number
  readonly count?: number
}

const remembered = new Map<number, { key: string; body: string }[]>()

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

async function run({ port, path, keys, callers = IN_FLIGHT, ...limits }: Job): Promise<Sample> {
  const sockets = Array.from({ length: callers }, () => connect({ port, host: '127.0.0.1', noDelay: true }))
  await Promise.all(sockets.map((socket) => once(socket, 'connect')))
  const lanes = sockets.map(exchanger)
  const known = remembered.get(port) ?? []
  remembered.set(port, known)
  const result = await sample(callers, limits, async (lane) => {
    const earlier = keys === 'replay' ? known[randomInt(known.length)] : undefined
    const key = earlier?.key ?? randomUUID()
    const order = orderFor(key)
    const head = `POST ${path} HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\ncontent-length: ${order.length}\r\n`
    const response =
      (await lanes[lane]?.(`${head}${keys === 'none' ? '' : `idempotency-key: ${key}\r\n`}\r\n${order}`)) ?? ''
    const body = response.slice(response.indexOf('{"id"'), response.lastIndexOf('}') + 1)
    if (!response.startsWith('HTTP/1.1 201') || !body.includes(key) || (earlier && earlier.body !== body))
      throw new Error(`A wrong response:\n${response}`)
    if (keys === 'remember') known.push({ key, body })
  })
  for (const socket of sockets) socket.destroy()
  return result
}

process.on('message', async (job: Job) => process.send?.(await run(job)))

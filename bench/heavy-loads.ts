/** What one tenant, a stranger or an operator can do within every stated limit. */
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { connect, type Socket } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import { createOnce, openStore } from '../dist/index.js'
import type { StoreKind } from '../harness/stores.js'

const MIB = 2 ** 20
export const ADMIN_TOKEN = 'a-token-for-the-benchmark'

export interface Target {
  readonly port: number
  readonly adminPort: number
  readonly storeUrl: string
}

export interface HeavyLoad {
  /** `N` stands for the count. */
  readonly title: string
  readonly count: number
  readonly stores?: readonly StoreKind[]
  readonly profile?: 'cord'
  readonly gatewayOnly?: boolean
  /** Not measured. */
  prepare?(target: Target, count: number): Promise<unknown>
  /** Gives the status of each of the load's own requests. */
  run(target: Target, count: number): Promise<string[]>
}

interface Sending {
  readonly key?: string
  readonly credential?: string
  readonly body?: Buffer | string
  /** In place of the body's true length. */
  readonly framing?: string
}

/** Connections that a load has left open. */
export const open = new Set<Socket>()

function send({ port }: Target, path: string, sending: Sending = {}): Socket {
  const { key = randomUUID(), credential = 'heavy', body = '{}', framing = `content-length: ${body.length}` } = sending
  const socket = connect(port, '127.0.0.1').on('error', () => {})
  open.add(socket.on('close', () => open.delete(socket)))
  const headers = [`authorization: ${credential}`, `idempotency-key: ${key}`, 'content-type: application/json', framing]
  socket.write(`POST ${path} HTTP/1.1\r\nhost: bench\r\nconnection: close\r\n${headers.join('\r\n')}\r\n\r\n`)
  socket.write(body)
  return socket
}

/** Reads the answer to its end, and keeps only its status. */
function statusOf(socket: Socket): Promise<string> {
  let status = 'cut off'
  socket.once('data', (head: Buffer) => (status = head.toString('latin1', 9, 12))).resume()
  return new Promise((resolve) => socket.on('close', () => resolve(status)))
}

function atOnce(count: number, start: () => Socket): Promise<string[]> {
  return Promise.all(Array.from({ length: count }, () => statusOf(start())))
}

async function inLanes(lanes: number, count: number, one: () => Promise<string>): Promise<string[]> {
  const statuses: string[] = []
  let started = 0
  const lane = async (): Promise<void> => {
    while (started++ < count) statuses.push(await one())
  }
  await Promise.all(Array.from({ length: lanes }, lane))
  return statuses
}

/** Leaves the connections as they are for a while, and tells which got an answer. */
async function leftOpen(sockets: Socket[]): Promise<string[]> {
  await sleep(4000)
  return sockets.map((socket) => socket.read(12)?.toString('latin1', 9) ?? 'no answer yet')
}

function askAdmin({ adminPort }: Target, path: string, count: number): Promise<string[]> {
  return inLanes(1, count, async () => {
    const headers = { authorization: `Bearer ${ADMIN_TOKEN}` }
    const response = await fetch(`http://127.0.0.1:${adminPort}${path}`, { headers })
    await response.arrayBuffer()
    return `${response.status}`
  })
}

async function leaveUnknown({ storeUrl }: Target, count: number): Promise<void> {
  const store = await openStore(storeUrl)
  const runOnce = createOnce({ store, tenant: 'heavy', logger: { info() {}, warn() {}, error() {} } })
  const lose = (): Promise<string> => Promise.reject(new Error('No answer'))
  await inLanes(1000, count, () => runOnce(randomUUID(), {}, lose).catch(() => 'unknown'))
  await runOnce.close()
  await store.close()
}

const storeLarge = (target: Target): Promise<string> => statusOf(send(target, '/large/9', { key: 'large' }))

export const HEAVY_LOADS: Readonly<Record<string, HeavyLoad>> = {
  burst: {
    title: 'N responses of 9 MiB at once',
    count: 60,
    stores: ['postgres', 'redis'],
    run: (target, count) => atOnce(count, () => send(target, '/large/9')),
  },
  retries: {
    title: 'N retries of a 9 MiB response',
    count: 200,
    prepare: storeLarge,
    run: (target, count) => atOnce(count, () => send(target, '/large/9', { key: 'large' })),
  },
  reuses: {
    title: 'N other requests under its key',
    count: 200,
    prepare: storeLarge,
    run: (target, count) => atOnce(count, () => send(target, '/large/9', { key: 'large', body: '[]' })),
  },
  unread: {
    title: 'N retries that do not read it',
    count: 200,
    prepare: storeLarge,
    run: (target, count) => leftOpen(Array.from({ length: count }, () => send(target, '/large/9', { key: 'large' }))),
  },
  uploads: {
    title: 'N uploads that stall at 8 MiB',
    count: 16,
    run(target, count) {
      const stalled = { body: Buffer.alloc(8 * MIB, 'x'), framing: `content-length: ${9 * MIB}` }
      return leftOpen(Array.from({ length: count }, () => send(target, '/pay', stalled)))
    },
  },
  waiters: {
    title: 'N duplicates that ask to wait',
    count: 10_000,
    profile: 'cord',
    async run(target, count) {
      const statuses: string[] = Array(count).fill('waiting')
      for (let index = 0; index < count; index++) {
        const socket = send(target, '/never', { key: 'slow' })
        void statusOf(socket).then((status) => (statuses[index] = status))
        await once(socket, 'connect')
        // The machine has only so many file descriptors.
        while (open.size > 12_000) await sleep(10)
      }
      // A server accepts connections in their order, so by this answer it has seen them all.
      await statusOf(send(target, '/pay'))
      await sleep(2000)
      return [...statuses]
    },
  },
  chunks: {
    title: 'N × 5 MB in chunks of one byte',
    count: 1,
    run(target, count) {
      const body = Buffer.from(`${'1\r\nx\r\n'.repeat(5e6)}0\r\n\r\n`)
      return atOnce(count, () => send(target, '/pay', { body, framing: 'transfer-encoding: chunked' }))
    },
  },
  members: {
    title: 'N JSON objects of a million members',
    count: 8,
    run(target, count) {
      const names = Array.from({ length: 1e6 }, (_, index) => ((index * 7919) % 36 ** 4).toString(36))
      const body = Buffer.from(`{${names.map((name) => `"${name}":1`).join(',')}}`)
      return atOnce(count, () => send(target, '/pay', { body }))
    },
  },
  strangers: {
    title: 'N made-up credentials on long paths',
    count: 3000,
    gatewayOnly: true,
    run: (target, count) =>
      inLanes(32, count, () => statusOf(send(target, `/${'x'.repeat(14_000)}`, { credential: randomUUID() }))),
  },
  scrapes: {
    title: 'Scrapes of N unknown keys',
    count: 100_000,
    gatewayOnly: true,
    prepare: leaveUnknown,
    run: (target) => askAdmin(target, '/metrics', 10),
  },
  listings: {
    title: 'Listings over N responses of 2 MiB',
    count: 500,
    stores: ['sqlite', 'postgres'],
    gatewayOnly: true,
    prepare: (target, count) => inLanes(4, count, () => statusOf(send(target, '/large/2'))),
    run: (target) => askAdmin(target, '/api/keys?limit=1', 10),
  },
}

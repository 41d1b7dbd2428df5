import { once } from 'node:events'
import { type AddressInfo, connect, createServer, type Socket } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Random } from './random.js'

/** `drop` swallows this and all that follows in its direction. A number of milliseconds, or a promise, delays it. */
export type Fate = 'pass' | 'drop' | 'reset' | number | Promise<unknown>

export interface Link {
  readonly url: string
  readonly port: number
  faults: number
  /** Breaks the connections that it has, and takes new ones. */
  cut(): void
  close(): void
}

/** A TCP link on loopback. `target` is asked for each connection, and `fateOf` for each piece of data. */
export async function startLink(
  target: () => number,
  fateOf: (direction: 'request' | 'reply', data: Buffer) => Fate = () => 'pass',
): Promise<Link> {
  const sockets = new Set<Socket>()
  const server = createServer({ noDelay: true }, (near) => {
    const far = connect({ port: target(), host: '127.0.0.1', noDelay: true })
    const carry = (from: Socket, to: Socket, direction: 'request' | 'reply'): void => {
      let dropping = false
      // In order, and a delayed request still arrives after its sender has given up.
      let queue: Promise<unknown> = Promise.resolve()
      sockets.add(from)
      from.on('error', () => {})
      from.on('close', () => {
        sockets.delete(from)
        void queue.then(() => to.end(() => to.destroy()))
      })
      from.on('data', (data) => {
        const fate = dropping ? 'drop' : fateOf(direction, data)
        if (fate !== 'pass' && !dropping) link.faults++
        if (fate === 'drop') dropping = true
        else if (fate === 'reset') near.resetAndDestroy()
        else queue = queue.then(() => (typeof fate === 'number' ? sleep(fate) : fate)).then(() => to.write(data))
      })
    }
    carry(near, far, 'request')
    carry(far, near, 'reply')
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  const { port } = server.address() as AddressInfo
  const link: Link = {
    url: `http://127.0.0.1:${port}`,
    port,
    faults: 0,
    cut() {
      for (const socket of sockets) socket.destroy()
    },
    close() {
      server.close()
      link.cut()
    },
  }
  return link
}

/** Each piece of data is dropped, reset or delayed with probability `rate`. */
export function lossy(random: Random, rate: number, longestDelayMs: number): () => Fate {
  return () => (random.chance(rate) ? random.pick<Fate>(['drop', 'reset', random.between(1, longestDelayMs)]) : 'pass')
}

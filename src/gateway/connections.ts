/** Connections to the upstream, and what is mended on their sockets. */

import { subscribe } from 'node:diagnostics_channel'
import { once } from 'node:events'
import { connect, isIP, Socket } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import { connect as connectTls } from 'node:tls'
import { buildConnector } from 'undici'
import { BoundedMap } from '../engine/bounded-map.js'

const CONNECT_TIMEOUT_MS = 10_000

/** Each probe keeps a local port for a minute, and Linux has 28,000. */
const PROBE_GAP_MS = 4
const PROBE_TIMEOUT_MS = 500
const LONGEST_REST_MS = 600_000
const MOST_SERVERS = 256

/**
 * Connections for guarded requests. If one breaks after its request was written, nothing tells whether the request ran.
 * A server that stops gracefully breaks two kinds: idle ones that it has answered on, and new ones that it has not
 * accepted yet. So each request gets a new connection, and is written only once the server has accepted that.
 */
export class Connections {
  readonly address: { readonly host: string; readonly port: number }
  private readonly isTls: boolean
  private readonly probes = new BoundedMap<string, Probes>(MOST_SERVERS)
  private session: { readonly name: string; readonly ticket: Buffer } | undefined

  constructor(url: URL) {
    this.isTls = url.protocol === 'https:'
    this.address = { host: url.hostname.replace(/^\[|\]$/g, ''), port: Number(url.port) || (this.isTls ? 443 : 80) }
  }

  /** `host` is the request's Host header. If this rejects, nothing was sent. */
  async open(host: string): Promise<Socket> {
    const socket = this.isTls ? this.connectTls(host) : connect(this.address)
    const timer = setTimeout(
      () => socket.destroy(new Error('The connection took too long to open')),
      CONNECT_TIMEOUT_MS,
    )
    socket.setNoDelay(true).on('error', () => {})
    // Only a server that has accepted a connection can finish a handshake on it.
    await once(socket, this.isTls ? 'secureConnect' : 'connect').finally(() => clearTimeout(timer))
    if (!this.isTls) await this.probesOf(socket.remoteAddress ?? this.address.host).next()
    if (!socket.writable || socket.readableEnded) {
      socket.destroy()
      throw socket.errored ?? new Error('The connection closed before the request was sent')
    }
    return socket
  }

  private connectTls(host: string): Socket {
    const name = host.replace(/:\d+$/, '').replace(/^\[|\]$/g, '')
    const session = this.session?.name === name ? this.session.ticket : undefined
    return connectTls({ ...this.address, servername: isIP(name) ? undefined : name, session }).on(
      'session',
      (ticket) => {
        this.session = { name, ticket }
      },
    )
  }

  /** A name may stand for several servers, which come and go. */
  private probesOf(host: string): Probes {
    const probes = this.probes.get(host) ?? new Probes({ host, port: this.address.port })
    this.probes.set(host, probes)
    return probes
  }
}

/**
 * A probe is a connection that says nothing and hangs up. A server accepts connections in their order, so once it has
 * closed the probe, it has accepted all that were open before. One probe serves all that wait for it.
 */
class Probes {
  private upcoming: Promise<void> | undefined
  private lastAt = Number.NEGATIVE_INFINITY
  private restMs = 0
  private restUntil = 0

  constructor(private readonly address: { readonly host: string; readonly port: number }) {}

  next(): Promise<void> | undefined {
    if (performance.now() < this.restUntil) return undefined
    this.upcoming ??= this.probe()
    return this.upcoming
  }

  private async probe(): Promise<void> {
    const waitMs = this.lastAt + PROBE_GAP_MS - performance.now()
    await (waitMs > 0 ? sleep(waitMs) : undefined)
    this.upcoming = undefined
    this.lastAt = performance.now()
    const socket = connect(this.address).end().resume()
    const closed = once(socket, 'close', { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) })
    const failure: Error | undefined = await closed.then(
      () => undefined,
      (error) => error,
    )
    socket.destroy()
    if (failure?.name === 'AbortError') this.rest()
    // The server may have stopped listening. It has then reset what it had not accepted, and that news is on its way.
    else if (failure) await sleep(10)
  }

  /** A server that takes one connection at a time answers no probe while ours is open, so it is asked less and less. */
  private rest(): void {
    const now = performance.now()
    if (now < this.restUntil) return
    const isAgain = this.restMs > 0 && now - this.restUntil < 60_000
    this.restMs = isAgain ? Math.min(8 * this.restMs, LONGEST_REST_MS) : PROBE_TIMEOUT_MS
    this.restUntil = now + this.restMs
  }
}

/**
 * The side that closes first keeps its port for a minute, unless it resets. Node calls `destroySoon` once the answer is
 * whole. This is not for a large request, some of which a reset could still drop.
 */
export function resetWhenAnswered(socket: Socket): void {
  socket.destroySoon = reset
}

function reset(this: Socket): void {
  if (this.writable) this.resetAndDestroy()
  else this.destroy()
}

/**
 * A server may answer and close while a large body is still being written. Node would then drop the connection for the
 * failed write, with the answer unread. The reading side still reports a connection that closed with no answer.
 */
export function readPastFailedWrites(socket: Socket): void {
  Object.assign(socket, FORGIVING_WRITES)
}

const FORGIVING_WRITES: Pick<Socket, '_write' | '_writev'> = {
  _write(chunk, encoding, done) {
    Socket.prototype._write.call(this, chunk, encoding, unlessClosed(done))
  },
  _writev(chunks, done) {
    Socket.prototype._writev?.call(this, chunks, unlessClosed(done))
  },
}

function unlessClosed(done: (error?: Error | null) => void): (error?: NodeJS.ErrnoException | null) => void {
  return (error) => done(error?.code === 'EPIPE' || error?.code === 'ECONNRESET' ? null : error)
}

/** The length of a status line up to the last digit of its status, as in `HTTP/1.1 100`. */
const STATUS_END = 12

/** Follows the heads of one connection's responses, in whatever pieces they come. */
class Heads {
  /** `line`: the start of a head. `interim`: the rest of an interim response's head. `final`: nothing more to look at. */
  private place: 'line' | 'interim' | 'final' = 'final'
  /** The start of the line that is being read. */
  private line = ''

  expectResponse(): void {
    this.place = 'line'
    this.line = ''
  }

  rewrite(chunk: Buffer): void {
    for (let at = 0; at < chunk.length && this.place !== 'final'; at++) {
      const character = String.fromCharCode(chunk[at] as number)
      if (character === '\n') {
        if (this.line === '') this.place = 'line'
        this.line = ''
      } else if (character !== '\r' && this.line.length < STATUS_END) {
        this.line += character
        if (this.place !== 'line' || this.line.length < STATUS_END) continue
        const status = this.line.slice(-3)
        if (status === '100') chunk.write('2', at)
        // After a 101, the bytes are no longer HTTP.
        this.place = status.startsWith('1') && status !== '101' ? 'interim' : 'final'
      }
    }
  }
}

const headsOf = new WeakMap<Socket, Heads>()

// No request is pipelined, so the next byte to arrive starts the response to this one.
subscribe('undici:client:sendHeaders', (message) =>
  headsOf.get((message as { socket: Socket }).socket)?.expectResponse(),
)

/**
 * Some servers send `100 Continue` unasked. HTTP allows that, but undici drops the connection, although it skips every
 * other interim response. So on its way to undici, the status 100 becomes 102.
 */
export function connectorPastContinues(): buildConnector.connector {
  const connect = buildConnector({})
  return (options, done) =>
    connect(options, (...result) => {
      const [, socket] = result
      if (socket) {
        headsOf.set(socket, new Heads())
        socket.push = pushRewritten
      }
      done(...result)
    })
}

function pushRewritten(this: Socket, chunk: Buffer | null): boolean {
  if (chunk) headsOf.get(this)?.rewrite(chunk)
  return Socket.prototype.push.call(this, chunk)
}

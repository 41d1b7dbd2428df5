/** Connections to the upstream, and what is mended on their sockets. */

import { subscribe } from 'node:diagnostics_channel'
import { Socket } from 'node:net'
import { buildConnector } from 'undici'
import { SMALL_BYTES } from '../http/memory/collector.js'

export function connector(): buildConnector.connector {
  const connect = buildConnector({})
  return (options, done) =>
    connect(options, (...result) => {
      const [, socket] = result
      if (socket) {
        headsOf.set(socket, new Heads())
        socket.push = pushRewritten
        Object.assign(socket, FORGIVING_WRITES)
        // Node cannot reset a TLS connection.
        if (options.protocol === 'http:') socket.destroy = resetIfAnswered
      }
      done(...result)
    })
}

/**
 * The side that closes first keeps its port for a minute, unless it resets, and Linux has 28,000 ports. undici gives the
 * reason "reset" once a connection's last answer is whole. A reset could still drop some of a large request.
 */
function resetIfAnswered(this: Socket, reason?: Error): Socket {
  const mayReset = reason?.message === 'reset' && this.writable && this.bytesWritten <= SMALL_BYTES
  if (!mayReset) return Socket.prototype.destroy.call(this, reason)
  // As `destroy` would, since undici makes one more error for a connection that closes with none.
  this.emit('error', reason)
  return this.resetAndDestroy()
}

// undici makes that reason just after this message. Nobody reads its stack, which took a twentieth of the gateway's time.
const { stackTraceLimit } = Error
subscribe('undici:request:trailers', () => {
  Error.stackTraceLimit = 0
  queueMicrotask(() => Object.assign(Error, { stackTraceLimit }))
})

/**
 * A server may answer and close while a large body is still being written. Node would then drop the connection for the
 * failed write, with the answer unread. The reading side still reports a connection that closed with no answer.
 */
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

/**
 * Some servers send `100 Continue` unasked. HTTP allows that, but undici drops the connection, although it skips every
 * other interim response. So this follows one connection's heads, in whatever pieces they come, and turns 100 into 102.
 */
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

function pushRewritten(this: Socket, chunk: Buffer | null): boolean {
  if (chunk) headsOf.get(this)?.rewrite(chunk)
  return Socket.prototype.push.call(this, chunk)
}

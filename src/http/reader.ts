import { EventEmitter } from 'node:events'
import type { Server, ServerResponse } from 'node:http'
import { Duplex } from 'node:stream'

/** What a reader gets in place of its usual time, while a response that cannot be refused waits for its room. */
const HURRIED_MS = 1000

/** A socket, or an HTTP/2 stream. */
type Connection = Duplex & { readonly server?: Server; setTimeout(ms: number): unknown }

/**
 * Calls `done` when the answer has left, or its caller has. A caller that takes nothing for `patienceMs` is cut off:
 * Node's timer counts any progress of a write as activity. Returns what shortens that time.
 */
export function watchReader(
  res: ServerResponse | undefined,
  patienceMs: number,
  done: () => void,
): (() => void) | undefined {
  const connection = res && connectionOf(res)
  // An adapter may have led the response's own members to the handler's draft, so those of its class are used.
  const { prependListener, removeListener } = EventEmitter.prototype
  // If other code has answered already, this answer will never be sent.
  if (!connection || connection.destroyed || Reflect.get(Object.getPrototypeOf(res), 'headersSent', res)) {
    return void done()
  }
  let timeoutMs = patienceMs
  const startTimer = (): void => void connection.setTimeout(timeoutMs)
  // With nothing left to write, it is the answer that is slow, and not its reader.
  const cut = (): void => void (connection.writableLength > 0 && connection.destroy())
  const end = (): void => {
    for (const [event, listener] of listeners) removeListener.call(res, event, listener)
    connection.off('close', end)
    timeoutMs = 0
    if (!connection.destroyed) connection.setTimeout(connection.server?.timeout ?? 0)
    done()
  }
  // These go before Node's own listener, which starts the connection's idle timer at the finish.
  const listeners = Object.entries({ finish: end, timeout: cut, socket: startTimer })
  for (const [event, listener] of listeners) prependListener.call(res, event, listener)
  // A response that waits behind another on its connection hears nothing of the connection's end.
  connection.setMaxListeners(0).on('close', end)
  startTimer()
  return () => {
    if (timeoutMs <= HURRIED_MS) return
    timeoutMs = HURRIED_MS
    startTimer()
  }
}

/** Undefined for a response that a test or a serverless platform made up. */
function connectionOf(res: ServerResponse): Connection | undefined {
  const { stream, socket } = (res.req ?? {}) as { stream?: unknown; socket?: unknown }
  const connection = stream ?? socket
  return connection instanceof Duplex && 'setTimeout' in connection ? (connection as Connection) : undefined
}

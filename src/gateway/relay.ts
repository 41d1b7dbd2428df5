import { type IncomingHttpHeaders, type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http'
import type { Duplex } from 'node:stream'
import type { Dispatcher } from 'undici'
import { meansDown } from './breaker.js'
import type { HeaderMap } from './headers.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import type { Reply } from './reply.js'

type Controller = Dispatcher.DispatchController

/** Streams the upstream's response to the caller, at the caller's pace. */
export class Relay implements Dispatcher.DispatchHandler {
  protected readonly res: ServerResponse
  /** undici gives it just before it writes the request's first byte. */
  protected controller: Controller | undefined

  constructor(protected readonly reply: Reply) {
    const { res } = reply
    this.res = res
    res.on('close', () => res.writableFinished || this.onHangUp())
  }

  protected onHangUp(): void {
    this.controller?.abort(new Error('The caller hung up'))
  }

  onRequestStart(controller: Controller): void {
    this.controller = controller
    if (this.res.destroyed) this.onHangUp()
  }

  onResponseStart(_controller: Controller, status: number, headers: IncomingHttpHeaders): void {
    if (status < 200 || (meansDown(status) && this.reply.standInForUpstream())) return
    this.res.writeHead(status, this.reply.headersFrom(status, headers))
    if (isBodiless(status)) return void this.res.end()
    // An event stream may have nothing to say for a while.
    if (headers['content-length'] === undefined) this.res.flushHeaders()
  }

  onResponseData(controller: Controller, chunk: Buffer): void {
    if (this.res.writableEnded || this.res.write(chunk) || controller.paused) return
    controller.pause()
    this.res.once('drain', () => controller.resume())
  }

  onResponseEnd(): void {
    if (!this.res.writableEnded) this.res.end()
  }

  onResponseError(_controller: Controller, error: Error): void {
    if (this.res.writableEnded) return
    if (this.res.headersSent || this.res.destroyed) this.res.destroy()
    else this.reply.refuse(this.controller ? GATEWAY_REFUSALS.broken : GATEWAY_REFUSALS.unreachable, error)
  }

  /** The upstream accepted a WebSocket: from here on, bytes pass both ways. */
  onRequestUpgrade(_controller: Controller, status: number, headers: IncomingHttpHeaders, upstream: Duplex): void {
    const caller = this.res.socket
    this.controller = undefined
    if (!caller || caller.destroyed) return void upstream.destroy()
    this.reply.noteUpgrade(status)
    this.res.detachSocket(caller)
    caller.write(headOf(status, headers as HeaderMap), 'latin1')
    for (const [from, to] of [
      [caller, upstream],
      [upstream, caller],
    ] as [Duplex, Duplex][]) {
      from
        .on('error', () => to.destroy())
        .on('close', () => to.end(() => to.destroy()))
        .pipe(to)
    }
  }
}

/** Such a response's Content-Length is that of a body which is not sent, and undici takes that for a fault. */
export function isBodiless(status: number): boolean {
  return status === 204 || status === 304
}

export function hasBody({ headers }: IncomingMessage): boolean {
  return headers['transfer-encoding'] !== undefined || Number(headers['content-length']) > 0
}

/** For a socket that Node's HTTP server has let go of. */
export function headOf(status: number, headers: Readonly<HeaderMap>): string {
  const lines = Object.entries(headers).flatMap(([name, value]) => [value].flat().map((one) => `${name}: ${one}\r\n`))
  return `HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${lines.join('')}\r\n`
}

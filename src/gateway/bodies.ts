import type { IncomingMessage, ServerResponse } from 'node:http'
import { joined } from '../core/bytes.js'
import type { BodyReading } from '../http/route.js'

/** The gateway has no memory left for this body just now. */
export class BusyError extends Error {}

/** Reads the bodies of guarded requests, within one budget for all that are held at once. */
export class Bodies {
  private held = 0

  constructor(
    private readonly budget: number,
    private readonly limit: number,
    private readonly timeoutMs: number,
  ) {}

  /** `read` may be called again for the same result. `free` gives the bytes back to the budget. */
  of(req: IncomingMessage, res: ServerResponse): { read(): Promise<BodyReading>; free(): void } {
    let size = 0
    let reading: Promise<BodyReading> | undefined
    const read = (resolve: (reading: BodyReading) => void, reject: (error: Error) => void): void => {
      if (Number(req.headers['content-length']) > this.limit) return resolve('too-large')
      if (req.destroyed) return resolve('incomplete')
      const chunks: Buffer[] = []
      const end = (result: BodyReading | Error): void => {
        clearTimeout(timer)
        req.off('data', keep).off('end', whole).off('close', giveUp)
        if (result instanceof Error) reject(result)
        else resolve(result)
      }
      const keep = (chunk: Buffer): void => {
        chunks.push(chunk)
        size += chunk.length
        this.held += chunk.length
        if (size > this.limit) end('too-large')
        else if (this.held > this.budget && this.held > size) end(new BusyError())
      }
      const whole = (): void => end(joined(chunks))
      const giveUp = (): void => end('incomplete')
      const timer = setTimeout(giveUp, this.timeoutMs)
      req.on('data', keep).on('end', whole).on('close', giveUp)
      askForBody(req, res)
    }
    return {
      read: () => (reading ??= new Promise(read)),
      free: () => {
        this.held -= size
        size = 0
      },
    }
  }
}

/** A caller that sent `Expect: 100-continue` waits for this, so one that is refused need not upload at all. */
export function askForBody(req: IncomingMessage, res: ServerResponse): void {
  if (req.headers.expect) res.writeContinue()
}

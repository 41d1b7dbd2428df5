import type { IncomingMessage, ServerResponse } from 'node:http'
import { type Hold, type Holder, SMALL_BYTES } from '../http/budget.js'
import type { Guard } from '../http/guard.js'
import { Intake } from '../http/intake.js'
import type { BodyReading } from '../http/reading.js'

/** A guarded request's body, which is read once, for whoever needs it first. */
export class Upload {
  hold: Hold | undefined
  tenant = ''
  private reading: Promise<BodyReading> | undefined

  constructor(
    private readonly req: IncomingMessage,
    readonly res: ServerResponse,
    private readonly guard: Guard,
    private readonly timeoutMs: number,
  ) {}

  read(holder: Holder): Promise<BodyReading> {
    this.hold ??= this.guard.memory.budget.holdFor(holder)
    this.reading ??= readBody(this.req, this.res, this.hold, this.guard.limits.requestBytes, this.timeoutMs)
    return this.reading
  }

  /** From now on the body counts against this tenant, with what has been read of it. False if that is past its share. */
  passTo(tenant: Holder): boolean {
    const before = this.hold
    this.tenant = tenant.name
    const { budget } = this.guard.memory
    this.hold = budget.holdFor(tenant)
    if (!before?.bytes) return true
    this.hold.set(before.bytes)
    before.release()
    return budget.fits(this.hold, this.hold.bytes)
  }

  /** The whole body, of which this keeps nothing. */
  take(): Promise<Buffer> {
    const { reading } = this
    this.reading = undefined
    return reading as Promise<Buffer>
  }
}

/** Reads as far as the hold gets room. */
async function readBody(
  req: IncomingMessage,
  res: ServerResponse,
  hold: Hold,
  limit: number,
  timeoutMs: number,
): Promise<BodyReading> {
  const declared = Number(req.headers['content-length'])
  if (declared > limit) return 'too-large'
  if (declared > SMALL_BYTES && !(await hold.ask(declared))) return 'busy'
  if (req.destroyed) return 'incomplete'
  return new Promise((resolve) => {
    const intake = new Intake(declared, limit, (bytes) => hold.ask(bytes))
    const end = (reading: BodyReading): void => {
      clearTimeout(timer)
      req.off('data', keep).off('end', whole).off('close', giveUp)
      resolve(reading)
    }
    const keep = (chunk: Buffer): void => {
      intake.add(chunk)
      if (intake.isTooLarge) return end('too-large')
      const room = intake.mayGoOn()
      if (room === true) return
      req.pause()
      void Promise.resolve(room).then((isGranted) => (isGranted ? req.resume() : end('busy')))
    }
    const whole = (): void => end(intake.take())
    const giveUp = (): void => end('incomplete')
    const timer = setTimeout(giveUp, timeoutMs)
    req.on('data', keep).on('end', whole).on('close', giveUp)
    askForBody(req, res)
  })
}

/** A caller that sent `Expect: 100-continue` waits for this, so one that is refused need not upload at all. */
export function askForBody(req: IncomingMessage, res: ServerResponse): void {
  if (req.headers.expect) res.writeContinue()
}

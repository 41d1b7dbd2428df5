/** A guarded request's body: reading it, whose share of memory it counts against, and the labels in it. */

import type { IncomingMessage, ServerResponse } from 'node:http'
import { BoundedMap } from '../engine/bounded-map.js'
import type { LabelsInput } from '../engine/options.js'
import type { Hold, Holder } from '../engine/semaphore.js'
import { checkJson } from '../fingerprint/canonical.js'
import { inForm } from '../fingerprint/fields.js'
import { findSource, textOf } from '../fingerprint/json-text.js'
import { type Paced, STRETCH } from '../fingerprint/paced.js'
import { type Body, FORM, mediaTypeOf } from '../fingerprint/request.js'
import type { Guard } from '../http/guard.js'
import { Intake, SMALL_BYTES } from '../http/memory/collector.js'
import type { BodyReading } from '../http/request.js'

/** A guarded request's body, which is read once, for whoever needs it first. */
export class Upload {
  hold: Hold | undefined
  tenant = ''
  private reading: Promise<BodyReading> | undefined
  private isAskedFor = false

  /** With `mayRunAnyway`, a body that cannot be read whole is put back, so that the upstream can still get it. */
  constructor(
    private readonly req: IncomingMessage,
    readonly res: ServerResponse,
    private readonly guard: Guard,
    private readonly timeoutMs: number,
    private readonly mayRunAnyway: boolean,
  ) {}

  read(holder: Holder, waitsForRoom: boolean): Promise<BodyReading> {
    this.hold ??= this.guard.memory.budget.holdFor(holder)
    this.hold.isPatient = waitsForRoom
    this.reading ??= this.readWithin(this.hold)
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

  /** The body of a request that runs unguarded: its bytes if all were read, or else its stream, from the start. */
  async takeAsItIs(): Promise<Buffer | IncomingMessage> {
    const body = await this.take()
    if (body instanceof Uint8Array) return body
    this.askForIt()
    return this.req
  }

  /** The request is answered without its body. */
  drop(): void {
    this.hold?.release()
    if (this.isAskedFor) this.req.resume()
  }

  private askForIt(): void {
    if (!this.isAskedFor) askForBody(this.req, this.res)
    this.isAskedFor = true
  }

  /** Reads as far as the hold gets room. */
  private async readWithin(hold: Hold): Promise<BodyReading> {
    const { req } = this
    const limit = this.guard.limits.requestBytes
    const declared = Number(req.headers['content-length'])
    if (declared > limit) return 'too-large'
    if (declared > SMALL_BYTES && !(await hold.ask(declared))) return 'busy'
    if (req.destroyed) return 'incomplete'
    return new Promise((resolve) => {
      const intake = new Intake(declared, limit, (bytes) => hold.ask(bytes))
      const end = (reading: BodyReading): void => {
        clearTimeout(timer)
        req.off('data', keep).off('end', whole).off('close', giveUp)
        if (this.mayRunAnyway && typeof reading === 'string') putBack(req, intake.take())
        resolve(reading)
      }
      const keep = (chunk: Buffer): void => {
        intake.add(chunk)
        if (intake.isTooLarge) return end('too-large')
        const room = intake.mayGoOn()
        if (typeof room === 'boolean') return room ? undefined : end('busy')
        req.pause()
        void room.then((isGranted) => (isGranted ? req.resume() : end('busy')))
      }
      const whole = (): void => end(intake.take())
      const giveUp = (): void => end('incomplete')
      const timer = setTimeout(giveUp, this.timeoutMs)
      req.on('data', keep).on('end', whole).on('close', giveUp)
      this.askForIt()
    })
  }
}

function putBack(req: IncomingMessage, bytes: Buffer): void {
  req.pause()
  if (bytes.length > 0) req.unshift(bytes)
}

/** A caller that sent `Expect: 100-continue` waits for this, so one that is refused need not upload at all. */
export function askForBody(req: IncomingMessage, res: ServerResponse): void {
  if (req.headers.expect) res.writeContinue()
}

const MOST_NAMES = 20_000

/**
 * The callers that the upstream or the forward-auth endpoint has accepted lately. Anybody can make up a credential or
 * an address, so until then a caller's bodies count against the one share that all strangers have.
 */
export class Acquaintances {
  private readonly names = new BoundedMap<string, true>(MOST_NAMES)

  has(name: string): boolean {
    return this.names.has(name)
  }

  add(name: string): void {
    this.names.set(name, true)
  }
}

/** Values are taken from the text, so a long account number is not rounded. `/a/b` is the form field `a[b]`. */
export function* labelsIn(
  body: Body,
  contentType: string | undefined,
  pointers: Readonly<Record<string, string>>,
  maxDepth: number,
): Paced<LabelsInput> {
  if (body instanceof Uint8Array && body.length > STRETCH.characters) yield
  const text = (body instanceof Uint8Array && textOf(body)) || ''
  const valueIn = (yield* checkJson(text, maxDepth)) ? inJson : mediaTypeOf(contentType) === FORM ? inForm : undefined
  if (!valueIn) return {}
  const labels: [string, unknown][] = []
  for (const [name, pointer] of Object.entries(pointers)) labels.push([name, yield* valueIn(text, pointer)])
  return Object.fromEntries(labels)
}

function* inJson(json: string, pointer: string): Paced<string | undefined> {
  const source = yield* findSource(json, pointer)
  // An object would put part of the body in the store.
  if (!source || /^[{[n]/.test(source)) return undefined
  return source.startsWith('"') ? JSON.parse(source) : source
}

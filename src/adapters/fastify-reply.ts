import type { FastifyReply } from 'fastify'
import { type Authorship, HeldResponse, type Run, SharedResponse, type StoredResponse } from './kit/index.js'

/** Through Fastify rather than past it, so that outer hooks add their fresh headers. */
export function sendReply(reply: FastifyReply, { status, headers, body }: StoredResponse): FastifyReply {
  return reply
    .code(status)
    .headers(headers)
    .send(body.length > 0 ? body : undefined)
}

/** Hands anything that was thrown to the error handler. `send` alone does that only for an `Error`. */
export function sendError(reply: FastifyReply, error: unknown): void {
  ;(reply as Slots)[symbolsOf(reply).isError] = true
  reply.send(error)
}

/** A held response with a reply of the handler's own, whose `raw` is the draft. Serialisers and hooks run on it as usual. */
export interface HeldReply extends HeldResponse {
  readonly reply: FastifyReply
  /** Whether somebody else's answer has gone to the caller. */
  readonly isOvertaken: boolean
  asHandler<Result>(action: () => Result): Result
}

export function holdReply(run: Run, reply: FastifyReply): HeldReply {
  // A helper that a hook has put on this very reply or request may be bound to the reply, and would pass a copy by.
  const leadsToReply = (value: unknown): boolean => typeof value === 'function' || value === reply
  const hasHelpers = Object.values(reply).some(leadsToReply) || Object.values(reply.request).some(leadsToReply)
  return hasHelpers ? new ViewedReply(run, reply) : new CopiedReply(run, reply)
}

/** The usual way, which patches nothing and needs no async context: the handler gets a copy of the reply. */
class CopiedReply extends HeldResponse implements HeldReply {
  readonly reply: FastifyReply

  constructor(
    run: Run,
    private readonly real: FastifyReply,
  ) {
    super(run, real.raw, real.getHeaders())
    const copy: FastifyReply = Object.assign(Object.create(Object.getPrototypeOf(real)), real)
    copyHeaders(real, copy)
    copy.raw = this.draft
    const send = (payload?: unknown): FastifyReply => {
      noteSend(this.authorship, copy.statusCode, payload)
      return real.send.call(copy, payload)
    }
    // V8 puts a function that is written straight into a property in its old space, where this one would keep the
    // whole request alive until a full collection. That cost 50 µs a request.
    copy.send = send
    this.reply = copy
  }

  get isOvertaken(): boolean {
    return this.isAnsweredByOthers()
  }

  asHandler<Result>(action: () => Result): Result {
    return action()
  }

  /** `onResponse` hooks get the real reply, and may read what the handler or a hook left on the copy. */
  protected override beforeSending(): void {
    const { raw: _raw, send: _send, ...state } = this.reply
    Object.assign(this.real, state)
  }

  protected override sendInstead(response: StoredResponse): void {
    // The headers that were set on Node's response have been cleared with the mark.
    sendReply(this.real.headers(this.outer), response)
  }
}

/** For a handler that shares the reply with other code, as under Nest. */
export class SharedReply extends SharedResponse {
  constructor(run: Run, real: FastifyReply) {
    super(run, real.raw, real.getHeaders())
    const copy = { ...real }
    copyHeaders(real, copy)
    // Fastify keeps a reply's headers and progress under symbols.
    this.divide(real, Object.getOwnPropertySymbols(real), copy)
    this.watchAnswersOn(real)
  }

  override noteCall(method: PropertyKey, args: readonly unknown[]): void {
    this.markUncertainUnlessInView()
    if (method === 'send') noteSend(this.authorship, this.draft.statusCode, args[0])
    super.noteCall(method, args)
  }
}

class ViewedReply extends SharedReply implements HeldReply {
  private readonly speaker = this.speakers.add()

  constructor(
    run: Run,
    private readonly real: FastifyReply,
  ) {
    super(run, real)
  }

  get reply(): FastifyReply {
    return this.speaker.view(this.real)
  }

  asHandler<Result>(action: () => Result): Result {
    return this.speaker.run(action)
  }
}

function noteSend(authorship: Authorship, status: number, payload: unknown): void {
  if (payload instanceof Error) authorship.threw(payload)
  else authorship.answered(isFetchResponse(payload) ? payload.status : status)
}

/** Fastify's own test, which also takes the `Response` of another copy of undici. */
function isFetchResponse(payload: unknown): payload is Response {
  return (payload as { [Symbol.toStringTag]?: string } | undefined)?.[Symbol.toStringTag] === 'Response'
}

type Slots = FastifyReply & Record<symbol, unknown>

function copyHeaders(from: FastifyReply, to: object): void {
  const { headers } = symbolsOf(from)
  const copy = { ...((from as Slots)[headers] as Record<string, unknown>) }
  // Fastify adds a cookie to the list in place.
  if (Array.isArray(copy['set-cookie'])) copy['set-cookie'] = [...copy['set-cookie']]
  ;(to as Slots)[headers] = copy
}

interface Symbols {
  readonly headers: symbol
  readonly isError: symbol
}

/** By the reply's class, because an app may hold several copies of Fastify, each with its own symbols. */
const symbolsByClass = new WeakMap<object, Symbols>()

function symbolsOf(reply: FastifyReply): Symbols {
  const kind = Object.getPrototypeOf(reply)
  const known = symbolsByClass.get(kind)
  if (known) return known
  const find = (description: string): symbol => {
    const symbol = Object.getOwnPropertySymbols(reply).find((own) => own.description === description)
    if (!symbol) throw new Error(`unavez does not support this version of Fastify: its reply has no ${description}`)
    return symbol
  }
  const symbols = { headers: find('fastify.reply.headers'), isError: find('fastify.reply.isError') }
  symbolsByClass.set(kind, symbols)
  return symbols
}

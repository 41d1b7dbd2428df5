import type { IncomingMessage, ServerResponse } from 'node:http'
import { isIP } from 'node:net'
import type { Logger } from '../engine/events.js'
import { isJson, textOf } from '../fingerprint/json-text.js'
import type { Guard } from '../http/guard.js'
import { methodAndPath } from '../http/parse.js'
import type { StoredResponse } from '../http/response.js'

/** What a line says of its request. None of it is a credential, a query or a body. */
interface Facts {
  request?: string
  route?: string
  tenant?: string | undefined
  key?: string
  operationId?: string | undefined
  /** `passed` without the guard, `ran` under it, `observed`, `replayed`, the code of a refusal, or else `gateway`. */
  answer?: string
  outcome?: string
  attemptMs?: number
  address?: string | undefined
  forwardedFor?: string | undefined
}

interface Entry {
  readonly facts: Facts
  readonly startedAt: number
  /** A caller may hang up while its key is being claimed. The line still has to say whether the request ran. */
  deciding?: Promise<unknown>
}

/** One line for each request, when its answer has left or its caller has. */
export class AccessLog {
  private readonly entries = new WeakMap<ServerResponse, Entry>()
  /** The requests that are upstream, by operation id. */
  private readonly running = new Map<string | undefined, Facts>()

  constructor(
    guard: Guard,
    private readonly logger: Pick<Logger, 'info'>,
  ) {
    guard.subscribe((event) => {
      if (event.type !== 'finished') return
      const facts = this.running.get(event.operationId)
      if (facts) Object.assign(facts, { outcome: event.outcome, attemptMs: rounded(event.durationMs) })
    })
  }

  open(req: IncomingMessage, res: ServerResponse): void {
    const facts = {
      request: methodAndPath(req.method ?? '', req.url ?? ''),
      address: req.socket.remoteAddress,
      forwardedFor: lastForwardedFor(req),
    }
    this.entries.set(res, { facts, startedAt: performance.now() })
    res.once('close', () => void this.write(res, res.headersSent ? res.statusCode : undefined, res.writableEnded))
  }

  note(res: ServerResponse, facts: Facts): void {
    const noted = this.entries.get(res)?.facts
    if (!noted) return
    Object.assign(noted, facts)
    if (facts.answer === 'ran' || facts.answer === 'observed') this.running.set(noted.operationId, noted)
  }

  /** For an answer that the gateway sends itself. */
  noteOwn(res: ServerResponse, response: StoredResponse): void {
    this.note(res, { answer: response.headers['idempotent-replayed'] ? 'replayed' : (codeOf(response) ?? 'gateway') })
  }

  /** `deciding` must not reject. */
  waitFor(res: ServerResponse, deciding: Promise<unknown>): void {
    const entry = this.entries.get(res)
    if (entry) entry.deciding = deciding
  }

  async write(res: ServerResponse, status: number | undefined, isWhole: boolean): Promise<void> {
    const entry = this.entries.get(res)
    if (!entry) return
    const ending = { durationMs: rounded(performance.now() - entry.startedAt), cutShort: !isWhole || undefined }
    await entry.deciding
    const { facts } = entry
    this.entries.delete(res)
    if (this.running.get(facts.operationId) === facts) this.running.delete(facts.operationId)
    this.logger.info({ ...facts, tenant: visible(facts.tenant), status, ...ending }, 'request')
  }
}

function rounded(ms: number): number {
  return Math.round(10 * ms) / 10
}

/** The code of one of our refusals, in any profile's shape. */
function codeOf({ status, headers, body }: StoredResponse): string | undefined {
  const text = status >= 400 && headers['cache-control'] === 'no-store' ? textOf(body) : undefined
  const refusal = text && isJson(text) ? JSON.parse(text) : undefined
  const code = refusal?.code ?? refusal?.error?.code
  return typeof code === 'string' && /^[a-z_]{1,60}$/i.test(code) ? code : undefined
}

/** The one address in that header which a proxy in front wrote itself. */
function lastForwardedFor({ headers }: IncomingMessage): string | undefined {
  const last = `${headers['x-forwarded-for'] ?? ''}`.split(',').at(-1)?.trim() ?? ''
  return last.length <= 45 && isIP(last) ? last : undefined
}

/** JSON leaves some characters as they are that a terminal obeys. */
function visible(text: string | undefined): string | undefined {
  return text?.replace(/[\p{C}\u2028\u2029]/gu, (one) => `\\u${one.codePointAt(0)?.toString(16).padStart(4, '0')}`)
}

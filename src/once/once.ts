import { type Duration, toMilliseconds } from '../core/duration.js'
import type { Attempt, Operation, Result } from '../core/engine/attempt.js'
import type { EngineOptions } from '../core/engine/context.js'
import { checkTransactional, type Decision, Engine } from '../core/engine/engine.js'
import type { Listener } from '../core/events.js'
import { type KeyInfo, type LabelsInput, toLabels } from '../core/key-info.js'
import { isStorableName } from '../core/storage/store.js'
import { canonicalValue, compileIgnored } from '../fingerprint/canonical.js'
import { fingerprintOf } from '../fingerprint/hash.js'
import type { StoredResponse } from '../http/response.js'

export interface OnceCallOptions {
  /** Whose key this is: a provider's or a queue's name, or an account. */
  readonly tenant?: string | undefined
  readonly labels?: LabelsInput | undefined
  /** Fields of the input that may change between deliveries: names, or JSON pointers. */
  readonly ignore?: readonly string[] | undefined
  readonly retention?: Duration | undefined
  /** Whether a duplicate waits for the running attempt. Default true. */
  readonly wait?: boolean | undefined
  /** For work whose only effect is what it writes through `operation.transaction`. */
  readonly transaction?: boolean | undefined
}

export interface OnceOptions<Client = unknown> extends EngineOptions<Client>, Omit<OnceCallOptions, 'labels'> {
  /** May give an unknown key's value for now. It must only read; nothing is stored. */
  readonly lookup?: ((key: KeyInfo) => Promise<{ readonly value: unknown } | undefined>) | undefined
  /** Settles unknown keys in the background. Undefined is "can't tell". */
  readonly reconcile?: ((key: KeyInfo) => Promise<OnceVerdict | undefined>) | undefined
}

export type OnceVerdict = { readonly reason?: string } & (
  | { readonly outcome: 'executed'; readonly value?: unknown }
  | { readonly outcome: 'not-executed' | 'unknown' }
)

export interface Once<Client = unknown> {
  /** Runs `work` at most once for this key. Every call gets its value, as JSON carries it, or an error. */
  <Value>(
    key: string,
    input: unknown,
    work: (operation: Operation<Client>) => Value | Promise<Value>,
    options?: OnceCallOptions,
  ): Promise<Value>
  subscribe(listener: Listener): () => void
  /** Refuses new work and waits for what is running. A store that you opened stays open. */
  close(): Promise<void>
}

const REFUSALS = {
  'different-request': ['IDEMPOTENCY_KEY_REUSED', 'This key was used with a different input'],
  running: ['IDEMPOTENCY_IN_FLIGHT', 'Work with this key is still running: try again later'],
  unknown: ['IDEMPOTENCY_CONFLICT', 'Work with this key may have had its effect, and is held until it is settled'],
  completed: ['IDEMPOTENCY_CONFLICT', 'Work with this key is done, but its value is not stored'],
  unavailable: [
    'IDEMPOTENCY_STORE_UNAVAILABLE',
    'The store is unavailable, and this call had no effect: try again later',
  ],
  unreadable: ['IDEMPOTENCY_RECORD_UNREADABLE', 'This key is taken, but its record cannot be read'],
} as const

/** `once` has no value to give. It throws, so that a consumer cannot acknowledge the message by oversight. */
export class OnceError extends Error {
  override readonly name = 'OnceError'
  readonly code: (typeof REFUSALS)[keyof typeof REFUSALS][0]

  /** @internal */
  constructor(
    refusal: keyof typeof REFUSALS,
    readonly key: string,
  ) {
    super(REFUSALS[refusal][1])
    this.code = REFUSALS[refusal][0]
  }
}

/**
 * The engine without HTTP, for webhooks and queue consumers.
 *
 * @example
 * const once = createOnce({ store, tenant: 'provider-webhooks' })
 * await once(event.id, event, (operation) => credit(event.account, event.amount, operation.id))
 */
export function createOnce<Client>(options: OnceOptions<Client>): Once<Client> {
  const { lookup, reconcile } = options
  const engine = new Engine<Client>('once', {
    ...options,
    lookup: async (key) => {
      const found = await lookup?.(key)
      return found && responseOf(found.value)
    },
    reconcile:
      reconcile &&
      (async (key) => {
        const verdict = await reconcile(key)
        if (verdict?.outcome === 'executed') return { ...verdict, response: responseOf(verdict.value) }
        return verdict && { outcome: verdict.outcome, reason: verdict.reason }
      }),
  })
  const { settings, events } = engine.context
  const route = options.name ?? 'once'

  const once = async <Value>(
    key: string,
    input: unknown,
    work: (operation: Operation<Client>) => Value | Promise<Value>,
    call: OnceCallOptions = {},
  ): Promise<Value> => {
    // A call that names its tenant and has none must not fall back to a shared one.
    const tenant = checkName('tenant', 'tenant' in call ? call.tenant : options.tenant)
    const ignored = compileIgnored(call.ignore ?? options.ignore ?? [])
    if (typeof work !== 'function') throw new TypeError('once(key, input, work): work is not a function')
    const decision = await engine.decide({
      tenant,
      key: checkName('key', key),
      fingerprint: fingerprintOf(`once\n${canonicalValue(input, settings.limits.jsonDepth, ignored)}`),
      labels: toLabels(call.labels),
      route,
      wait: call.wait ?? options.wait ?? true,
      retentionMs: toMilliseconds('retention', call.retention ?? settings.retentionMs),
      transactional: checkTransactional(engine.context, call.transaction ?? options.transaction),
    })
    if (decision.kind === 'run') return run(decision.attempt, work, settings.limits.responseBytes)
    const response = replayOf(decision)
    const answer = response ? 'replayed' : REFUSALS[decision.kind][0]
    events.emit({ type: 'answered', route, answer, id: { tenant, key } })
    if (response) return valueIn(response)
    throw new OnceError(decision.kind, key)
  }

  return Object.assign(once, {
    subscribe: (listener: Listener) => events.subscribe(listener),
    close: () => engine.close(),
  })
}

async function run<Value, Client>(
  attempt: Attempt<Client>,
  work: (operation: Operation<Client>) => Value | Promise<Value>,
  limit: number,
): Promise<Value> {
  let value: Value
  try {
    value = await work(attempt)
  } catch (error) {
    await attempt.finish(declaredBy(attempt, undefined) ?? { outcome: 'unknown', cause: 'throw' })
    throw error
  }
  let response: StoredResponse | undefined
  try {
    response = responseOf(value)
  } catch {
    // The effect stands though JSON cannot carry its value, so the key completes with nothing to return.
  }
  const kept = response && response.body.length <= limit ? response : undefined
  const standing = await attempt.finish(declaredBy(attempt, kept) ?? { outcome: 'executed', response: kept })
  if (standing !== 'stands') throw new OnceError(standing === 'in-doubt' ? 'running' : 'unavailable', attempt.key)
  return response ? valueIn(response) : value
}

function declaredBy({ declared }: Attempt, response: StoredResponse | undefined): Result | undefined {
  if (declared === 'unknown') return { outcome: declared, cause: 'declared' }
  return declared && { outcome: declared, response }
}

function replayOf(decision: Decision<unknown>): StoredResponse | undefined {
  if (decision.kind === 'completed') return decision.response
  return decision.kind === 'unknown' ? decision.lookedUp : undefined
}

function responseOf(value: unknown): StoredResponse {
  return { status: 200, headers: {}, body: Buffer.from(JSON.stringify(value) ?? '') }
}

function valueIn<Value>({ body }: StoredResponse): Value {
  return body.length > 0 ? JSON.parse(new TextDecoder().decode(body)) : (undefined as Value)
}

function checkName(what: string, name: unknown): string {
  if (typeof name === 'string' && isStorableName(name)) return name
  throw new TypeError(`once needs a ${what}: a string of 1 to 255 characters`)
}

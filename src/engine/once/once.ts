import type { RunDueOptions, RunDueResult } from '../background/sweeper.js'
import { Engine } from '../engine.js'
import type { Listener } from '../events.js'
import type { FoundKey } from '../find.js'
import { infoOf, type KeyInfo } from '../key-info.js'
import type { Duration, LabelsInput } from '../options.js'
import { checkFunction, checkOptionNames } from '../options.js'
import { ENGINE_OPTION_NAMES, type EngineOptions } from '../settings.js'
import { findingOf, valuePayloadOf } from '../work/declaration.js'
import type { PlainOperation, TransactionOperation, ValueVerdict } from '../work/operation.js'
import { resolvePolicy, WORK_POLICY_NAMES, type WorkPolicy } from '../work/policy.js'
import type { DefinedOperation } from '../work/progress.js'
import type { Stored } from '../work/values.js'
import { Work } from '../work/work.js'
import { Calls, type Lookup, type OnceWork } from './calls.js'
import { type DefineOptions, Definitions } from './define.js'
import type { Definition } from './handler.js'

export interface OnceCallOptions extends WorkPolicy {
  /** Whose key this is: a provider's or a queue's name, or an account. */
  readonly tenant?: string | undefined
  readonly labels?: LabelsInput | undefined
  /** Whether a duplicate waits for the running attempt. Default true. */
  readonly wait?: boolean | undefined
}

export interface OnceOptions<Client = unknown> extends EngineOptions<Client>, Omit<OnceCallOptions, 'labels'> {
  /** May give an unknown key's value for now. It must only read; nothing is stored. */
  readonly lookup?: Lookup | undefined
  /** Settles unknown keys in the background. Undefined is "can't tell". It needs `name`. */
  readonly reconcile?: ((key: KeyInfo) => Promise<ValueVerdict | undefined>) | undefined
}

/** Each of these takes a call out of the transactions that `createOnce` turns on. */
type OtherKindOfWork =
  { readonly transaction: false } | { readonly resumable: true } | { readonly repeatable: Duration }

/** `Usual` is the operation of a call whose own options do not say whether it has a transaction. */
export interface Once<Client = unknown, Usual = PlainOperation<Client>> {
  /** Runs `work` at most once for this key, in a transaction that commits with its value. */
  <Value>(
    key: string,
    input: unknown,
    work: OnceWork<TransactionOperation<Client>, Value>,
    options: OnceCallOptions & { readonly transaction: true },
  ): Promise<Stored<Value>>
  /** Runs `work` at most once for this key, or resumes it. */
  <Value>(
    key: string,
    input: unknown,
    work: OnceWork<PlainOperation<Client>, Value>,
    options: OnceCallOptions & OtherKindOfWork,
  ): Promise<Stored<Value>>
  /** Runs `work` at most once for this key. Every call gets its value as it comes back from the store, or an error. */
  <Value>(key: string, input: unknown, work: OnceWork<Usual, Value>, options?: OnceCallOptions): Promise<Stored<Value>>
  /**
   * A resumable operation that finishes with no retry: any process that has defined it resumes it in the background.
   *
   * @example
   * const payOut = once.define('pay-out', async (order: Order, { step }) => step('send', ({ id }) => bank.send(order, id)))
   * await payOut(order.id, order, { tenant: order.shop })
   */
  define<Input, Value>(
    name: string,
    handler: Definition<Client, Input, Value>,
    options?: DefineOptions,
  ): DefinedOperation<Input, Value>
  /**
   * The key of this service that has used an operation id, a step's id or a reference, in any state. It rejects if
   * several keys have that reference.
   */
  find(id: string): Promise<FoundKey | undefined>
  /** Resumes, reconciles and purges until nothing is due or the time is up. With `background: false`, nothing else does. */
  runDue(options: RunDueOptions): Promise<RunDueResult>
  subscribe(listener: Listener): () => void
  /** Refuses new work and waits for what is running. A store that you opened stays open. */
  close(): Promise<void>
}

const CALL_OPTION_NAMES = [...WORK_POLICY_NAMES, 'tenant', 'wait', 'labels']
const OPTION_NAMES = [...ENGINE_OPTION_NAMES, ...WORK_POLICY_NAMES, 'tenant', 'wait', 'lookup', 'reconcile']

/**
 * The engine without HTTP, for webhooks and queue consumers.
 *
 * @example
 * const once = createOnce({ store, tenant: 'provider-webhooks' })
 * await once(event.id, event.data, (operation) => credit(event.data, operation.id))
 */
export function createOnce<Client>(
  options: OnceOptions<Client> & { readonly transaction: true },
): Once<Client, TransactionOperation<Client>>
export function createOnce<Client>(options: OnceOptions<Client>): Once<Client>
export function createOnce<Client>(options: OnceOptions<Client>): Once<Client> {
  const { lookup, reconcile } = options
  checkOptionNames('createOnce', options, OPTION_NAMES)
  checkFunction('lookup', lookup)
  checkFunction('reconcile', reconcile)
  // A wrong option should fail now, and before the engine's timers start.
  resolvePolicy({}, options, true)
  const engine = new Engine<Client>(
    {
      kind: 'once',
      usualNamings: [''],
      reconcile: reconcile && (async (record) => findingOf(await reconcile(infoOf(record)), valuePayloadOf)),
    },
    options,
  )
  const calls = new Calls(engine, lookup)
  const definitions = new Definitions(engine, calls, options)

  async function once<Value>(
    key: string,
    input: unknown,
    work: OnceWork<TransactionOperation<Client>, Value>,
    call: OnceCallOptions = {},
  ): Promise<Stored<Value>> {
    checkOptionNames('a call of once', call, CALL_OPTION_NAMES)
    if (typeof work !== 'function') throw new TypeError('once(key, input, work): work is not a function')
    const policy = resolvePolicy(options, call, engine.hasTransactions)
    // A call that names its tenant and has none must not fall back to a shared one.
    const tenant = 'tenant' in call ? call.tenant : options.tenant
    const wait = call.wait ?? options.wait ?? true
    const request = calls.requestFor({ tenant, key, input, labels: call.labels, wait, policy })
    const decision = await engine.decide(request)
    if (decision.kind !== 'run') return calls.answer(request, decision)
    return calls.valueOf<Value>(await calls.run(new Work(decision.attempt, engine.events, policy.classifyError), work))
  }

  return Object.assign(once, {
    define: definitions.define.bind(definitions),
    find: (id: string) => engine.find(id),
    runDue: (limit: RunDueOptions) => engine.runDue(limit),
    subscribe: (listener: Listener) => engine.events.subscribe(listener),
    close: () => engine.close(),
  })
}

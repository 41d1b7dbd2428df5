/** Defined operations: their versions, and the ways in which a run of one begins. */
import { current } from '../../model/claims.js'
import type { KeyRecord, Snapshot } from '../../model/record.js'
import type { Resumer } from '../background/resumer.js'
import { heedClosedBatches } from '../cancels.js'
import type { Decision } from '../claiming/decider.js'
import type { Defined, WorkRequest } from '../claiming/request.js'
import { looksStored, wholeNameIn } from '../claiming/tenant-names.js'
import type { Engine } from '../engine.js'
import { type Events, messageOf } from '../events.js'
import { checkName, checkOptionNames, type Duration, toFlag, toLimit, toMilliseconds } from '../options.js'
import type { Attempt } from '../running/attempt.js'
import { MOST_STEP_BYTES } from '../storage/payloads.js'
import { INPUT } from '../storage/slots.js'
import { type HandedOver, HOST, type Host, type Hosted } from '../work/host.js'
import { type ResolvedPolicy, resolvePolicy, type WorkPolicy } from '../work/policy.js'
import type {
  CancelOptions,
  DefinedCallOptions,
  DefinedOperation,
  SignalOptions,
  TenantOption,
} from '../work/progress.js'
import { StepError } from '../work/steps.js'
import { decodeValue, encodeValue } from '../work/values.js'
import { Work } from '../work/work.js'
import { Batch, type ItemOperation } from './batch.js'
import type { Calls, Ran } from './calls.js'
import { OnceError } from './errors.js'
import { cancelKey, getProgress, progressOf, sendSignal, type Target } from './follow.js'
import { type BatchMaker, type Definition, Handler, toReason } from './handler.js'

export interface DefineOptions extends Pick<WorkPolicy, 'retention' | 'timeout' | 'grace' | 'ignore'> {
  /** A new key runs the highest version, and an open key the one that it began with. Default 1. */
  readonly version?: number | undefined
  /** After so many runs in a row that finish no step, the key is held for a person. Default 20. */
  readonly maxAttempts?: number | undefined
  /** The first pause before a run in the background. It doubles. Default 1 s. */
  readonly backoff?: Duration | undefined
  /** Default 10 min. */
  readonly maxBackoff?: Duration | undefined
  /** How many of one tenant's keys a process runs at once in the background. Default 8. */
  readonly concurrency?: number | undefined
}

const OPTION_NAMES = [
  'version',
  'retention',
  'timeout',
  'grace',
  'ignore',
  'maxAttempts',
  'backoff',
  'maxBackoff',
  'concurrency',
]

type Shared = WorkPolicy & DefinedCallOptions

/** The defined operations of one guard, or one `once`. */
export class Definitions<Client> {
  private readonly operations = new Map<string, Operation<Client>>()

  constructor(
    private readonly engine: Engine<Client>,
    private readonly calls: Calls<Client>,
    private readonly shared: Shared,
  ) {}

  define<Input, Value>(
    name: string,
    handler: Definition<Client, Input, Value>,
    options: DefineOptions = {},
  ): DefinedOperation<Input, Value> {
    checkName("A defined operation's name", name)
    if (typeof handler !== 'function') throw new TypeError('define(name, handler): handler is not a function')
    checkOptionNames('define', options, OPTION_NAMES)
    const operation = this.operations.get(name) ?? new Operation(this.engine, this.calls, this.shared, name)
    operation.addVersion(handler as Definition<Client, unknown, unknown>, options)
    this.operations.set(name, operation)
    const members = {
      start: operation.start.bind(operation),
      get: operation.get.bind(operation),
      signal: operation.signal.bind(operation),
      cancel: operation.cancel.bind(operation),
    }
    // Not enumerable, so that logging an operation shows none of its engine's secrets.
    const defined = Object.defineProperty(Object.assign(operation.call.bind(operation), members), HOST, {
      value: operation,
    })
    return defined as DefinedOperation<Input, Value>
  }
}

interface Version<Client> {
  readonly defined: Omit<Defined, 'input'>
  readonly policy: ResolvedPolicy
  readonly handler: Definition<Client, unknown, unknown>
  readonly resumer: Resumer<Client>
}

/** All versions of one name. */
class Operation<Client> implements Host<Client> {
  private readonly versions = new Map<number, Version<Client>>()

  constructor(
    private readonly engine: Engine<Client>,
    private readonly calls: Calls<Client>,
    private readonly shared: Shared,
    private readonly name: string,
  ) {}

  private get highest(): Version<Client> {
    return this.versions.get(Math.max(...this.versions.keys())) as Version<Client>
  }

  addVersion(handler: Version<Client>['handler'], options: DefineOptions): void {
    const { engine, calls, name } = this
    const number = atLeastOne('version', options.version ?? 1)
    if (this.versions.has(number)) {
      throw new TypeError(
        `"${name}" is defined already: call define one time for each version, and keep what it returns`,
      )
    }
    const policy = resolvePolicy(this.shared, { ...options, resumable: true }, engine.hasTransactions)
    const retries = {
      maxAttempts: atLeastOne('maxAttempts', Math.min(options.maxAttempts ?? 20, Number.MAX_SAFE_INTEGER)),
      backoffMs: toMilliseconds('backoff', options.backoff ?? '1s'),
      maxBackoffMs: toMilliseconds('maxBackoff', options.maxBackoff ?? '10m'),
    }
    const defined = { name, version: number, isHandedOver: false, retries }
    const resumer = engine.resumeInBackground(
      defined,
      policy.terms,
      atLeastOne('concurrency', options.concurrency ?? 8),
      (record) => calls.aliasesOf(record),
      (attempt) => this.run(attempt),
    )
    this.versions.set(number, { defined, policy, handler, resumer })
  }

  async call(key: string, input: unknown, given: DefinedCallOptions = {}): Promise<unknown> {
    const request = this.requestFor(key, input, given, given.wait ?? this.shared.wait ?? true)
    const outcome = await this.runUntilItStops(request)
    return 'kind' in outcome ? this.calls.answer(request, outcome) : this.calls.valueOf(outcome)
  }

  async start(key: string, input: unknown, given: DefinedCallOptions = {}): Promise<void> {
    const request = this.requestFor(key, input, given, false)
    const decision = await this.enqueue(request)
    if (decision.kind === 'run') return
    const isStarted = decision.record && decision.kind !== 'different-request' && decision.kind !== 'other-service'
    if (!isStarted) await this.calls.answer(request, decision)
  }

  async get(key: string, options: TenantOption = {}): Promise<unknown> {
    checkOptionNames('get', options, ['tenant'])
    return getProgress(this.engine, this.targetOf(key, options))
  }

  async signal(key: string, name: string, value: unknown, options: SignalOptions = {}): Promise<unknown> {
    checkOptionNames('signal', options, ['tenant', 'id'])
    const { receipt, record } = await sendSignal(this.engine, this.targetOf(key, options), {
      name,
      value,
      id: options.id,
    })
    this.wake(record)
    return receipt
  }

  async cancel(key: string, options: CancelOptions): Promise<void> {
    checkOptionNames('cancel', options ?? {}, ['tenant', 'reason', 'undo'])
    const reason = toReason('cancel(key, { reason })', options?.reason)
    const cancel = { by: this.engine.service.name, reason, undoes: toFlag('undo', options.undo ?? true) }
    this.wake(await cancelKey(this.engine, this.targetOf(key, options), cancel))
  }

  prepareHandOver(
    events: Events,
    input: unknown,
    misuse: (message: string) => Error,
  ): (route: Attempt<Client>) => Promise<HandedOver> {
    if (events !== this.engine.events)
      throw misuse(
        `handOver() was given "${this.name}", which another guard or a once has defined. Use this guard's define()`,
      )
    try {
      const payload = this.payloadOf(input)
      return (route) => this.takeOver(route, payload)
    } catch (error) {
      throw misuse(`handOver(): ${messageOf(error)}`)
    }
  }

  /** A route that runs unguarded has no key to hand over, so the operation gets its request's id as one. */
  private async takeOver(route: Attempt<Client>, input: Uint8Array): Promise<HandedOver> {
    const { engine, calls, name } = this
    const { claimed, isGuarded } = route
    const takesOver = isGuarded && !route.isHandedOver ? claimed.attempt?.id : undefined
    const seen = route.isHandedOver ? await engine.tools.records.read(claimed) : route.latest
    const record = (isGuarded && current(seen)) || claimed
    if (route.visited && record !== claimed && record.fingerprint !== route.visited)
      return { state: 'released', started: false }
    if (record.definition && record.definition.name !== name) {
      throw new OnceError('different-request', record.key, {
        message: `This key was handed over to "${record.definition.name}", not to "${name}"`,
      })
    }
    const { defined, policy } = this.highest
    const own = calls.requestOf(isGuarded ? record : calls.unkeyed(claimed), name, policy)
    const request = {
      ...own,
      defined: { ...defined, input, isHandedOver: isGuarded, takesOver, operationId: claimed.operationId },
    }

    let started = false
    const outcome = await this.runUntilItStops(request, isGuarded ? seen : undefined, () => {
      started = !route.isHandedOver
      if (takesOver) route.handOver()
    })
    if ('kind' in outcome && !started && !route.isHandedOver) {
      const message = `The store did not take the key for "${name}"`
      route.steps?.haltWith('store', message)
      throw new StepError(message)
    }
    const latest = 'kind' in outcome ? (outcome.record ?? (await engine.peek(request))) : outcome.conclusion.saved
    const isOurs = latest && (latest.fingerprint === request.fingerprint || latest.state === 'cancelled')
    return { ...(isOurs ? await progressOf(engine, latest) : { state: latest ? 'released' : 'running' }), started }
  }

  /** A cancel that lands as a run ends leaves its undos to another run, which follows at once. */
  private async runUntilItStops(
    request: WorkRequest,
    known?: Snapshot,
    onClaim?: () => void,
  ): Promise<Ran | Refused<Client>> {
    const decision = await this.decide(request, known)
    if (decision.kind !== 'run') return decision
    onClaim?.()
    const ran = await this.run(decision.attempt)
    const { saved, withheld } = ran.conclusion
    const isOvertaken = saved?.cancel && saved.state === 'paused' && !ran.isCalledOff && withheld !== 'yielded'
    if (!isOvertaken || decision.attempt.claimed.cancel) return ran
    const again = await this.decide({
      ...request,
      defined: request.defined && { ...request.defined, takesOver: undefined },
    })
    return again.kind === 'run' ? this.run(again.attempt) : again
  }

  /** An open key resumes under its own version. */
  private async decide(request: WorkRequest, known?: Snapshot): Promise<Decision<Client>> {
    const decision = await this.engine.decide(request, known)
    const version = decision.kind === 'other-version' && this.versionOf(decision.record)
    if (!version) return decision
    const defined = {
      ...(request.defined as Defined),
      version: version.defined.version,
      retries: version.defined.retries,
    }
    return this.engine.decide({ ...request, terms: version.policy.terms, defined })
  }

  private async enqueue(request: WorkRequest, known?: Snapshot): Promise<Decision<Client>> {
    const decision = await this.engine.decide({ mayContinue: false, ...request }, known)
    if (decision.kind === 'run') await this.versionOf(decision.attempt.claimed)?.resumer.take(decision.attempt)
    return decision
  }

  private async run(attempt: Attempt<Client>): Promise<Ran> {
    const { engine, calls } = this
    const { claimed } = attempt
    const { policy, handler, resumer } = this.versionOf(claimed) as Version<Client>
    const work = new Work(attempt, engine.events, policy.classifyError)
    const run = new Handler(work, (name, operation, items) => this.batchOf(claimed, name, operation, items))
    const perform = async (): Promise<unknown> => {
      await heedClosedBatches(engine.tools, claimed)
      const input = await engine.payloads.loadWhole(claimed, INPUT, claimed.input as Uint8Array)
      return handler(decodeValue(input), run.context)
    }
    const ran = await calls.run(work, perform, (failure) => run.callOff(failure))
    engine.alarms.afterRun(claimed, ran.conclusion.saved, resumer)
    return ran
  }

  private batchOf(batch: KeyRecord, ...[name, given, items]: Parameters<BatchMaker>): ReturnType<BatchMaker> {
    const operation = (given as Partial<Hosted<Client>> | undefined)?.[HOST]
    if (!(operation instanceof Operation) || operation.engine !== this.engine) {
      throw new TypeError('its operation is not one that define() returned, on the same guard or once')
    }
    const made = new Batch(this.engine, operation.asItems(), batch, name, items)
    return { hash: made.hash, look: made.look.bind(made) }
  }

  private asItems(): ItemOperation {
    const { calls, name } = this
    const { defined, policy } = this.highest
    return {
      name,
      requestFor: (batch, key, input) => {
        const request = calls.requestFor(
          { tenant: undefined, key, input, definition: name, labels: undefined, wait: false, policy },
          batch,
        )
        return { defined: { input: this.payloadOf(input), ...defined }, ...request }
      },
      read: (request) => calls.read(request),
      start: (request, seen) => this.enqueue(request, seen),
    }
  }

  private requestFor(key: string, input: unknown, call: DefinedCallOptions, wait: boolean): WorkRequest {
    const { name } = this
    const { defined, policy } = this.highest
    checkOptionNames(`a call of ${name}`, call, ['tenant', 'labels', 'wait'])
    const request = this.calls.requestFor({
      tenant: this.tenantOf(call),
      key,
      input,
      definition: name,
      labels: call.labels,
      wait,
      policy,
    })
    return { defined: { input: this.payloadOf(input), ...defined }, ...request }
  }

  private targetOf(key: string, options: TenantOption): Target {
    const { engine, calls, name } = this
    const given = this.tenantOf(options)
    const whole = wholeNameIn(given)
    const named = this.requestFor(key, undefined, { tenant: whole === undefined ? given : name }, false)
    if (whole === undefined && looksStored(`${given}`, named.rules?.naming ?? '')) {
      throw new TypeError(
        'This tenant is a stored name, as operation.tenant is. Give your own name for it, or the one that find() gives',
      )
    }
    const request = whole === undefined ? named : { ...named, tenant: whole, aliasesUnder: () => [] }
    const { tenant, rules } = request
    const blank = {
      tenant,
      key,
      rules,
      service: engine.service.name,
      operationId: engine.tools.runtime.uuid(),
      terms: engine.planFor(request).terms,
    }
    return { name, blank, read: () => calls.read(request) }
  }

  /** A call that names its tenant and has none must not fall back to a shared one. */
  private tenantOf(options: TenantOption): string | undefined {
    return 'tenant' in options ? options.tenant : this.shared.tenant
  }

  private payloadOf(input: unknown): Uint8Array {
    const payload = encodeValue(input)
    if (payload.length <= MOST_STEP_BYTES) return payload
    throw new RangeError(
      `The input of ${this.name} is larger than ${MOST_STEP_BYTES} bytes: pass an id, and load the rest`,
    )
  }

  private versionOf({ definition }: KeyRecord): Version<Client> | undefined {
    return definition?.name === this.name ? this.versions.get(definition.version) : undefined
  }

  /** Spares the key its wait for a poll. */
  private wake(record: KeyRecord | undefined): void {
    if (record?.state === 'waiting' || record?.state === 'paused') this.versionOf(record)?.resumer.wake(record)
  }
}

type Refused<Client> = Exclude<Decision<Client>, { kind: 'run' }>

function atLeastOne(setting: string, value: number): number {
  if (value < 1) throw new RangeError(`${setting} is ${value}: write a whole number from 1`)
  return toLimit(setting, value)
}

/** What the engine says in each of its three kinds of span. */
import type { UnavezEvent } from '../events.js'
import type { KeyRecord } from '../model/record.js'
import { endSpan, inSpan, type Span } from '../tracing.js'
import type { Decision } from './decider.js'
import type { WorkRequest } from './request.js'
import type { StepAnswer } from './step-runner.js'

/** The request's own operation. A key that another request or service has taken is not its own. */
export function operationIdIn(decision: Decision): string | undefined {
  if (decision.kind === 'run') return decision.attempt.claimed.operationId
  const isOwn = decision.kind !== 'different-request' && decision.kind !== 'other-service'
  return isOwn ? decision.record?.operationId : undefined
}

/** The span is not made active, since one batch of writes serves many requests. */
export async function traceClaim<Client>(
  span: Span,
  { key, route }: WorkRequest,
  deciding: Promise<Decision<Client>>,
): Promise<Decision<Client>> {
  let decision: Decision<Client> | undefined
  try {
    decision = await deciding
    return decision
  } finally {
    endSpan(span, {
      about: { key, operationId: decision && operationIdIn(decision) },
      route,
      attributes: { 'unavez.decision': decision?.kind },
      failed: !decision || decision.kind === 'unavailable' || decision.kind === 'unreadable',
    })
  }
}

export async function traceStep(
  span: Span,
  { name, claimed, route }: { name: string; claimed: KeyRecord; route: string },
  pass: () => Promise<StepAnswer>,
): Promise<StepAnswer> {
  const wasDone = claimed.effects.some((step) => step.name === name && step.state === 'done')
  let answer: StepAnswer | undefined
  try {
    answer = await inSpan(span.updateName(`unavez step ${name}`), pass)
    return answer
  } finally {
    endSpan(span, {
      about: claimed,
      route,
      attributes: { 'unavez.step': name, 'unavez.step.result': answer && resultOf(answer, wasDone) },
      failed: answer?.kind !== 'value',
      error: answer?.kind === 'halt' ? answer.halt.reason.error : answer?.kind === 'error' ? answer.error : undefined,
    })
  }
}

function resultOf(answer: StepAnswer, wasDone: boolean): string {
  if (answer.kind === 'value') return wasDone ? 'recalled' : 'done'
  if (answer.kind === 'error') return 'no-effect'
  return answer.halt.kind === 'doubt' || answer.halt.kind === 'unsettled' ? 'in-doubt' : 'stopped'
}

export function endOutcome(span: Span, finished: Extract<UnavezEvent, { type: 'finished' }>): void {
  const { route, outcome, cause, error } = finished
  const attributes = { 'unavez.outcome': outcome, 'unavez.cause': cause }
  endSpan(span, { about: finished, route, attributes, failed: outcome === 'unknown', error })
}

/** OpenTelemetry spans. Their attributes are names and ids: never a body, a value, a tenant or an error's message. */
import { type Attributes, context, type Span, SpanStatusCode, trace } from '@opentelemetry/api'
import type { ErrorKind, KeyRecord } from '../model/record.js'

export type { Span }

/** Undefined unless an SDK records it, so that a caller then skips all the work of describing it. */
export function startSpan(name: string): Span | undefined {
  // The tracer is not kept, because the SDK may be set up after this module loads.
  const span = trace.getTracer('unavez').startSpan(name)
  return span.isRecording() ? span : undefined
}

/** Runs `work` with `span` as the active one, so that the spans which it starts are its children. */
export function inSpan<Result>(span: Span, work: () => Result): Result {
  return context.with(trace.setSpan(context.active(), span), work)
}

interface SpanEnding {
  readonly about: Pick<KeyRecord, 'key'> & { readonly operationId?: string | undefined }
  readonly route: string
  readonly attributes: Attributes
  readonly failed: boolean
  readonly error?: ErrorKind | undefined
}

export function endSpan(span: Span, { about, route, attributes, failed, error }: SpanEnding): void {
  span.setAttributes({
    'unavez.key': about.key,
    'unavez.operation_id': about.operationId,
    'unavez.route': route,
    'error.type': error?.code ?? error?.name,
    ...attributes,
  })
  if (failed) span.setStatus({ code: SpanStatusCode.ERROR })
  span.end()
}

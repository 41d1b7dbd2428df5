import Fastify, { type FastifyBaseLogger, type FastifyError, type FastifyInstance } from 'fastify'
import { ApiError } from './api-error.js'
import { addOpenApi } from './openapi.js'

/** The HTTP server without its routes: raw bodies, one error shape, and the OpenAPI document. */
export async function createServer(log: FastifyBaseLogger): Promise<FastifyInstance> {
  // While it drains it still serves, since its own 503 would not be in the API's words.
  const app = Fastify({
    loggerInstance: log,
    bodyLimit: 10 * 1024 * 1024,
    requestTimeout: 30_000,
    return503OnClosing: false,
  })
  app.decorateRequest('partnerId', '')
  // Signatures are over the bytes, and callers send JSON under any Content-Type or none.
  app.removeAllContentTypeParsers()
  app.addContentTypeParser('*', { parseAs: 'buffer' }, (_request, body, done) => done(null, body))

  app.setNotFoundHandler(() => {
    throw new ApiError(404, 'NOT_FOUND', 'There is no such route. /docs/ lists them.')
  })
  app.setErrorHandler<FastifyError | ApiError>((error, request, reply) => {
    const refusal = error instanceof ApiError ? error : refusalFor(error)
    const { message: cause } = (error.cause as Error | undefined) ?? error
    if (refusal.status >= 500) request.log.error({ cause }, 'request failed')
    return reply.code(refusal.status).send(refusal.body)
  })
  await addOpenApi(app)
  return app
}

/** Resolves when the requests that are under way have been answered. */
export async function closeServer(app: FastifyInstance): Promise<void> {
  // A connection that falls idle after the close would otherwise be kept alive.
  const closing = setInterval(() => app.server.closeIdleConnections(), 50)
  await app.close().finally(() => clearInterval(closing))
}

function refusalFor({ code, statusCode = 500, message }: FastifyError): ApiError {
  if (code?.startsWith('FST_') && statusCode < 500) return new ApiError(statusCode, 'INVALID_REQUEST', message)
  return new ApiError(500, 'INTERNAL_ERROR', 'The request failed, and may have taken effect. Retry with the same key.')
}

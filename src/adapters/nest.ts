// `unavez/nest`, for Nest on Express or Fastify.
export { beforeReplay } from './kit/index.js'
export { type IdempotentOptions, idempotent } from './nest-interceptor.js'
export {
  CurrentOperation,
  IdempotencyModule,
  type IdempotencyModuleAsyncOptions,
  type IdempotencyModuleOptions,
  Idempotent,
} from './nest-module.js'

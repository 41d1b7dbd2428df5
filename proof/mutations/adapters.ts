/** Faults in the adapters, which their tests must catch. `file` is under src/, and `caughtBy` goes to vitest. */
const generated = (name: string): string[] => ['test/adapters/who-answers.test.ts', '-t', name]

export const mutations = [
  {
    name: "an outer timer's answer taken for the handler's",
    file: 'adapters/kit/shared-response.ts',
    right: 'if (this.speakers.isWorkSpeaking) return true',
    wrong: "if (this.speakers.isWorkSpeaking || phase === 'drafting') return true",
    caughtBy: generated('Express 5, over'),
  },
  {
    name: "an inner timer's answer taken for the handler's",
    file: 'adapters/kit/speakers.ts',
    right: 'current?.group === this && !current.hasPassedOn',
    wrong: 'current?.group === this',
    caughtBy: generated('Express 5, over'),
  },
  {
    name: "middleware given the handler's own response",
    file: 'adapters/express.ts',
    right: 'index === chain.length - 1 ?',
    wrong: 'index >= 0 ?',
    caughtBy: generated('Express 5, over'),
  },
  {
    name: "the throw of an app's res.json taken for the handler's",
    file: 'adapters/kit/own-response.ts',
    right: 'this.noteAnswer()',
    wrong: '',
    caughtBy: ['test/adapters/other-answers.test.ts', '-t', 'own res.json'],
  },
  {
    name: "a timer's delayed answer mixed with the handler's",
    file: 'adapters/kit/shared-response.ts',
    right: 'if (SENDING.includes(name)) this.noteOthersAnswer()',
    wrong: "if (name === 'writeHead') this.noteOthersAnswer()",
    caughtBy: ['test/adapters/other-answers.test.ts', '-t', 'holding back'],
  },
  {
    name: "a later hook's error taken for the handler's",
    file: 'adapters/fastify-reply.ts',
    right: 'noteSend(this.authorship, copy.statusCode, payload)',
    wrong: '',
    caughtBy: generated('Fastify, over HTTP/1.1'),
  },
  {
    name: "a whole app's guard put before a route's authentication",
    file: 'adapters/kit/whole-app.ts',
    right: 'return isBroad(route) && !later().every(isBroad)',
    wrong: 'return false',
    caughtBy: ['test/adapters/whole-express.test.ts', '-t', 'on the way to another'],
  },
  {
    name: "a route's undeclared middleware left outside a whole app's guard",
    file: 'adapters/kit/whole-app.ts',
    right: 'if (undeclared.length === 0) return undefined',
    wrong: 'if (undeclared.length >= 0) return undefined',
    caughtBy: generated('each shape of route in a whole app on Koa'),
  },
  {
    name: "a replay given before a Hono route's declared checks",
    file: 'adapters/hono.ts',
    right: 'isExempt ? [] : checksAmong(own, later)',
    wrong: '[] as object[]',
    caughtBy: generated('each shape of route in a whole app on Hono 5'),
  },
  {
    name: 'a late answer stored though it missed middleware',
    file: 'adapters/kit/onion.ts',
    right: 'if (speaker.hasPassedOn) held.run.storeNoResponse()',
    wrong: '',
    caughtBy: ['test/adapters/late-answers.test.ts'],
  },
  {
    name: "a resolver's throw stored as a success",
    file: 'http/run/enclosed-failures.ts',
    right: 'if (isSuccess) return outcomeOfGraphql(results, isNamedGraphql)',
    wrong: 'if (isSuccess) return undefined',
    caughtBy: ['test/http/enclosed-failures.test.ts'],
  },
  {
    name: 'a reset HTTP/2 body taken for a whole one',
    file: 'adapters/kit/node-request.ts',
    right: 'httpVersionMajor === 2 && aborted === true',
    wrong: 'false',
    caughtBy: generated('node:http, over HTTP/2'),
  },
]
